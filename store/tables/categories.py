"""A categorical column's possible values, whose order Arrow and pandas keep."""

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True)
class Categories:
    values: pa.Array
    is_ordered: bool

    @property
    def type(self) -> pa.DataType:
        """With wide codes, as each part of a table may bring categories of its own."""
        return pa.dictionary(pa.int32(), self.values.type, self.is_ordered)

    def including(self, values: pa.Array) -> "Categories":
        joined = pa.concat_arrays([self.values, pc.unique(values).drop_null()])
        return replace(self, values=pc.unique(joined))

    def encode(self, values: pa.Array) -> pa.DictionaryArray:
        codes = pc.index_in(values, self.values)
        return pa.DictionaryArray.from_arrays(codes, self.values, ordered=self.is_ordered)
