"""Writes and reads Parquet exports. Each trial is a row, with its detail records as lists.

Only Arrow's plain types are read, and the file's pandas metadata never is, so nothing in a file can
name code to run.
"""

import contextlib
import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from toolkit.base.errors import UsageError, summarise
from toolkit.store.database import FORMAT_VERSION, require_known_format
from toolkit.store.old_formats import DERIVED
from toolkit.store.schema import DETAILS
from toolkit.store.tables import BATCH_SCHEMA, TRIALS_PER_BATCH, require_trial_columns

MAGIC = b"PAR1"
_VERSION_KEY = b"opgauge.format"
_ZSTD_LEVEL = 12


def write(tables: Iterable[pa.Table], sink: BinaryIO, schema: pa.Schema = BATCH_SCHEMA) -> int:
    """Write the tables as one file, and return the number of rows."""
    count = 0
    with pq.ParquetWriter(
        sink,
        schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)}),
        compression="zstd",
        compression_level=_ZSTD_LEVEL,
        # Measurements rarely repeat, and zstd finds the texts that do.
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for table in tables:
            writer.write_table(table)
            count += len(table)
    return count


def column_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return [name for name in file.schema_arrow.names if not name.startswith("__index_level")]


def batches(path: Path, names: Sequence[str] = BATCH_SCHEMA.names) -> Iterator[pa.Table]:
    """Yield the file's rows in batches with these columns, filling in those that it lacks."""
    with _opened(path) as file:
        wanted = {*names, *(DERIVED[name].source for name in names if name in DERIVED)}
        present = [name for name in file.schema_arrow.names if name in wanted]
        # Some column must be read, to count the rows.
        for batch in file.iter_batches(TRIALS_PER_BATCH, columns=present or ["run_id"]):
            yield conformed(pa.table(batch), names, path)


def read(path: Path, table: str, names: Sequence[str], where: Mapping[str, str]) -> pa.Table:
    """Return what `tables.read` would return for the store that was exported."""
    own = DETAILS.get(table, {})
    needed = dict.fromkeys(
        [*(table if n in own else n for n in names), *where, *[table] * bool(own)]
    )
    empty = BATCH_SCHEMA.empty_table().select(list(needed))
    rows = pa.concat_tables([empty, *batches(path, list(needed))])
    for name, value in where.items():
        rows = rows.filter(pc.equal(rows[name], value))
    if not own:
        return rows.select(names)
    lists = rows[table].combine_chunks()
    owners, records = lists.value_parent_indices(), lists.flatten()
    return pa.table({n: records.field(n) if n in own else rows[n].take(owners) for n in names})


def conformed(table: pa.Table, names: Sequence[str], path: Path) -> pa.Table:
    """Return these columns, cast to the schema's types from whatever another program used."""
    arrays = []
    for name in names:
        wanted = BATCH_SCHEMA.field(name).type
        if name not in table.column_names:
            arrays.append(_absent_column(table, name, wanted))
            continue
        try:
            arrays.append(_cast(table[name].combine_chunks(), wanted))
        except (pa.ArrowException, TypeError) as error:
            raise UsageError(
                f"Cannot read the column {name} of {path} ({summarise(error)}): export the rows "
                "again."
            ) from error
    return pa.table(arrays, schema=pa.schema([BATCH_SCHEMA.field(name) for name in names]))


def _absent_column(table: pa.Table, name: str, wanted: pa.DataType) -> pa.Array:
    if (derived := DERIVED.get(name)) is None:
        return pa.nulls(len(table), wanted)
    return pa.array(map(derived.convert, table[derived.source].to_pylist()), wanted)


def _cast(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    found = array.type
    if array.null_count == len(array):
        return pa.nulls(len(array), wanted)
    if pa.types.is_list(wanted) and isinstance(found, pa.ListType | pa.LargeListType):
        records = _cast(array.flatten(), wanted.value_type)
        ends = pc.cumulative_sum(array.value_lengths().fill_null(0).cast(pa.int32()))
        return pa.ListArray.from_arrays(
            pa.concat_arrays([pa.array([0], pa.int32()), ends]), records
        )
    if pa.types.is_struct(wanted) and pa.types.is_struct(found):
        given = dict(zip((field.name for field in found), array.flatten(), strict=True))
        parts = [_cast(given.get(f.name, pa.nulls(len(array))), f.type) for f in wanted]
        return pa.StructArray.from_arrays(parts, fields=list(wanted))
    binary = pa.types.is_binary(found) or pa.types.is_large_binary(found)
    if binary or isinstance(found, pa.BaseExtensionType):
        raise TypeError(f"{found} is not a plain type")
    if pa.types.is_timestamp(wanted) and (
        pa.types.is_integer(found) or pa.types.is_floating(found)
    ):
        raise TypeError("it holds numbers, not times")
    result = array.cast(wanted, safe=not pa.types.is_timestamp(found))
    result.validate(full=True)
    if pa.types.is_timestamp(wanted):
        years = pc.min_max(pc.year(result)).as_py()
        if years["min"] < datetime.MINYEAR or years["max"] > datetime.MAXYEAR:
            raise TypeError("it holds a time outside the calendar")
    return result


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream:
            file = pq.ParquetFile(stream, page_checksum_verification=True)
            marked = (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"0")
            require_known_format(int(marked), path)
            require_trial_columns(names := file.schema_arrow.names, path)
            if len(set(names)) < len(names):
                raise ValueError("a column is there twice")
            yield file
    except UsageError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"The Parquet file {path} is damaged or cut short ({summarise(error)}): copy or export "
            "it again."
        ) from error
