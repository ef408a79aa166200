"""The places that a commit changes."""

from dataclasses import dataclass
from typing import Any

from fsmount.store.arrays import StoredArray
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ConflictError, MetadataError, StoreError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import Location, derive_key
from fsmount.store.runtime.engine import Engine


@dataclass(frozen=True)
class Target:
    """Where some of a commit's changes go. Documents and new arrays need only the store."""

    store: KeyValueStore
    path: str
    """An array, or the folder that `name` is in."""
    name: str | None = None
    """The key of an object, or of a folder that is removed or moved."""
    array: StoredArray | None = None

    @property
    def location(self) -> Location:
        return self.store.location(self.path)

    @property
    def place(self) -> str:
        return self.path if self.name is None else self.name

    def to_json(self) -> dict[str, Any]:
        found_by = {name: getattr(self.store, name) for name in ("url", "settings", "login")}
        stated = found_by | {"path": self.path, "name": self.name, "encoding": None}
        if array := self.array:
            stated |= {"encoding": array.encoding, "shape": array.shape}
            stated |= {"meaning": meaning_of(array), "is_sharded": array.is_sharded}
            stated |= {"objects": array.generation.objects}
        return stated | {"is_atomic": self.store.is_atomic}


def meaning_of(array: StoredArray) -> str:
    """Equal for two arrays if they differ at most in size."""
    return derive_key(array.encoding_at_any_size)


def reopen(engine: Engine, store: KeyValueStore, path: str, encoding: str) -> StoredArray:
    """The array as it is now. `ConflictError` if our chunks would mean something else in it."""
    try:
        array = open_catalog(store, engine).open_stored(path)
    except MetadataError as error:
        raise ConflictError(str(error)) from None
    if array is None:  # perhaps only an unplugged disk, so this is worth trying again
        raise StoreError(f"{store.describe(path)} has vanished")
    if array.encoding != encoding:
        raise ConflictError(f"{store.describe(path)} has been resized or replaced")
    array.prepare_to_write()
    return array
