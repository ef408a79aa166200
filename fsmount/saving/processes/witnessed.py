"""An open file whose process may come to save over it."""

import threading
from typing import Any

from fsmount.formats.layout import Content
from fsmount.saving.processes.reading import Witness
from fsmount.store.kv.values import Bytes
from fsmount.tree.held import Handle, Inode

_joining = threading.Lock()


class WitnessedHandle(Handle):
    def __init__(
        self, inode: Inode, content: Content, witness: Witness | None, **settings: Any
    ) -> None:
        super().__init__(inode, content, **settings)
        if witness:
            with _joining:
                inode.witnesses = {**inode.witnesses, self: witness}

    def read(self, offset: int, size: int, *, wait: bool, is_cached: bool = True) -> Bytes | None:
        if not wait:  # what it gives is also written to the state disk
            return None
        if data := super().read(offset, size, wait=True, is_cached=is_cached):
            self.tell_witnesses(offset, data, is_shared=is_cached)
        return data

    def tell_witnesses(self, offset: int, data: Bytes, *, is_shared: bool) -> None:
        for handle, witness in self.inode.witnesses.items():
            if is_shared or handle is self:
                witness.note(offset, data, is_own=handle is self)

    def release(self) -> None:
        super().release()
        with _joining:
            self.inode.witnesses = {h: w for h, w in self.inode.witnesses.items() if h is not self}
