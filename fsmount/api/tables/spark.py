"""A Spark DataFrame as a table, by way of Parquet."""

import contextlib
import os
import re
import uuid
from dataclasses import replace
from typing import Any, Self

from fsmount.api import session
from fsmount.api.addresses import Address, open_destination
from fsmount.api.errors import DataError, Error, UsageError
from fsmount.api.tables.table import Table, table_at
from fsmount.store.kv.opening import url_of
from fsmount.store.kv.walking import delete_all, walk
from fsmount.store.tables.table import BLOCK_BYTES


class SparkTable(Table):
    """What `from_spark` returns. Its files stay until `delete`, or the end of a `with` block."""

    @property
    def url(self) -> str:
        """Where the files are, for `fsmount.open` or a mount."""
        return self._address.source

    def delete(self) -> None:
        _delete(self._address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


def from_spark(df: Any, cache_url: str | os.PathLike[str], **options: Any) -> SparkTable:
    """Have Spark write `df` to a new folder under `cache_url`, and open that with `options`."""
    if not type(df).__module__.startswith("pyspark.sql") or not hasattr(df, "observe"):
        raise UsageError(f"from_spark takes a Spark DataFrame, not {type(df).__name__}")
    from pyspark.sql import Observation, functions

    cache = Address.parse(cache_url, "", options)
    cache.run(lambda: open_destination(cache))  # fails before the job, not after it
    location = f"{_plain(cache.source).rstrip('/')}/spark-{uuid.uuid4().hex}"
    address = replace(cache, source=location)
    written = Observation()
    counted = _without_vectors(df).observe(written, functions.count("*").alias("rows"))
    try:
        counted.write.option("parquet.block.size", BLOCK_BYTES).parquet(_for_hadoop(location))
        table = table_at(address, address.path())
        if len(table) != (rows := written.get["rows"]):
            raise DataError(
                f"{address} has {len(table)} of the {rows} rows that Spark wrote: "
                "every executor must share cache_url with this machine"
            )
    except BaseException:
        with contextlib.suppress(Error):
            _delete(address)
        raise
    return SparkTable(address, table._handle)


def _without_vectors(df: Any) -> Any:
    """MLlib stores a vector as a struct that only Spark understands."""
    for field in df.schema.fields:
        if type(field.dataType).__name__ == "VectorUDT":
            from pyspark.ml.functions import vector_to_array
            from pyspark.sql.functions import when

            column = df["`{}`".format(field.name.replace("`", "``"))]
            df = df.withColumn(field.name, when(column.isNotNull(), vector_to_array(column)))
    return df


def _plain(location: str) -> str:
    return url_of(location) if location.startswith("file://") else location


def _for_hadoop(location: str) -> str:
    """Without a scheme, Hadoop would take a path to be in its default file system."""
    return re.sub("^s3://", "s3a://", location) if "://" in location else f"file://{location}"


def _delete(address: Address) -> None:
    location, _, name = address.source.rpartition("/")

    def delete() -> None:
        store = open_destination(replace(address, source=location or "/"))
        engine = session.engine_for(address.options)
        delete_all(store, walk(store, name, engine), engine)

    address.run(delete)
