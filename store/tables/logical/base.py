"""What every such type provides."""

import json
from collections.abc import Callable
from typing import Any, ClassVar, Self

import pyarrow as pa

TEXT = pa.large_string()


class _Value(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        if not self.is_valid:
            return None
        return self.type.plain(pa.repeat(self.value, 1))[0].as_py(**options)


class LogicalType(pa.ExtensionType):  # type: ignore[misc]
    """These are never registered, so that pandas and others can register their own."""

    NAME: ClassVar[str]

    def __init__(self, storage_type: pa.DataType, **settings: Any) -> None:
        self.settings = settings
        super().__init__(storage_type, self.NAME)

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps(self.settings, sort_keys=True).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Self:
        return cls(storage_type, **json.loads(serialized))

    def __arrow_ext_scalar_class__(self) -> type:
        return _Value

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) is True and self.settings == other.settings

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.NAME)

    def spell(self, storage: pa.Array) -> pa.Array:
        """As text. Nulls stay null."""
        raise NotImplementedError

    def parse(self, texts: pa.Array) -> pa.Array:
        """An array of this type, from what `spell` gives. Raises `ValueError`."""
        raise NotImplementedError

    def computable(self, storage: pa.Array) -> pa.Array:
        """Values that Arrow compares in this type's own order."""
        return storage

    def plain(self, storage: pa.Array) -> pa.Array:
        """The nearest of Arrow's own types, from which NumPy and Python values are made."""
        return storage


def map_distinct(values: pa.Array, function: Callable[[Any], Any], kind: pa.DataType) -> pa.Array:
    """Calls `function` once for each value that is not null."""
    encoded = values.dictionary_encode()
    return pa.array(map(function, encoded.dictionary.to_pylist()), kind).take(encoded.indices)
