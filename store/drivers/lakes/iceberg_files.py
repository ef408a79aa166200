"""pyiceberg's way to files, made of the source's own store."""

import io

from pyiceberg.io import FileIO, InputFile, OutputFile

from fsmount.store.catalog import MAX_METADATA_BYTES, Catalog
from fsmount.store.drivers.lakes.objects import key_at, plain_address, relative_to
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import ANY_AGE
from fsmount.store.location import join
from fsmount.store.runtime.jobs import current_job


class StoreFiles(FileIO):
    """Iceberg's paths are absolute. Those under the table's stated location are taken from the
    folder that it is in now, so that a copy never reads its original.
    """

    def __init__(self, catalog: Catalog, path: str, location: str) -> None:
        super().__init__()
        self.store, self.written = catalog.store, list[str]()
        self.job = current_job()
        """pyiceberg calls from threads of its own."""
        self._cache = catalog.engine.cache
        self._path, self._location = path, plain_address(location)

    def key_of(self, address: str) -> str:
        relative = relative_to(self._location, plain_address(address))
        return key_at(self.store, address) if relative is None else join(self._path, relative)

    def content_of(self, key: str) -> bytes:
        """Manifests never change, and the next version has nearly the same ones."""

        def fetch() -> bytes:
            if value := self.store.read(key, limit=MAX_METADATA_BYTES, not_before=ANY_AGE):
                return bytes(value.data)
            raise CorruptDataError(f"{self.store.describe(key)} is missing")

        identity = self.store.location(key), "manifest"
        return self._cache.get(identity, fetch, size=len) if self.store.is_remote else fetch()

    def new_input(self, location: str) -> "_File":
        return _File(self, location)

    new_output = new_input

    def delete(self, location: str | InputFile | OutputFile) -> None:
        key = self.key_of(location if isinstance(location, str) else location.location)
        self.job.run(lambda: self.store.delete(key))


class _File(InputFile, OutputFile):
    def __init__(self, files: StoreFiles, location: str) -> None:
        super().__init__(location)
        self._files, self._store, self._key = files, files.store, files.key_of(location)

    def __len__(self) -> int:
        stat = self._files.job.run(lambda: self._store.stat(self._key))
        return stat.size if stat else 0

    def exists(self) -> bool:
        return len(self) > 0

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self._files.job.run(lambda: self._files.content_of(self._key)))

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> "_Upload":
        return _Upload(self)

    def store(self, data: bytes) -> None:
        self._files.written.append(self._key)
        self._files.job.run(lambda: self._store.write(self._key, data))


class _Upload(io.BytesIO):
    def __init__(self, file: _File) -> None:
        super().__init__()
        self._file = file

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._file.store(data)

    def __del__(self) -> None:
        """One that was never closed is not whole, and is not stored."""
