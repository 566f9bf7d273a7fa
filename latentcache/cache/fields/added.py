"""A page's files for one group of added fields: parquet for scans, and the same values in blocks for single rows."""

from base64 import b64decode, b64encode

import pyarrow as pa

from latentcache.cache.fields.blocks import block_count, read_block, write_blocks
from latentcache.cache.fields.metadata import type_name
from latentcache.cache.fields.parquet import parsing, write_parquet
from latentcache.cache.fields.record import FieldFacts, Page, PagePart
from latentcache.storage import Storage

_BLOCK_BYTES = 16 << 10  # before compression, which gains little on fewer
_LENGTH_BYTES = 4
_MAX_BLOCK_BYTES = 1 << 30


def write_added(storage: Storage, generation: int, keys: pa.ChunkedArray, values: pa.Table) -> PagePart:
    values = values.replace_schema_metadata().combine_chunks()
    parquet = write_parquet(storage, generation, "added", values.add_column(0, "key", keys))
    block_rows = max(1, _BLOCK_BYTES * len(values) // max(values.nbytes, _BLOCK_BYTES))
    (batch,), schema, codec = values.to_batches(), values.schema.serialize().to_pybytes(), pa.Codec("zstd")

    def block(start: int) -> bytes:
        stream = schema + batch.slice(start, block_rows).serialize()
        return len(stream).to_bytes(_LENGTH_BYTES, "little") + codec.compress(stream, asbytes=True)

    blocks = write_blocks(storage, generation, "added", parquet, map(block, range(0, len(values), block_rows)))
    facts = {field.name: FieldFacts(type_name(field.type), values[field.name].null_count) for field in values.schema}
    return PagePart(parquet, blocks, block_rows, facts, b64encode(schema).decode())


def added_types(storage: Storage, part: PagePart) -> dict[str, pa.DataType]:
    with parsing(storage, part.parquet.file):
        schema = pa.ipc.read_schema(pa.py_buffer(b64decode(part.schema)))
        return {name: schema.field(name).type for name in part.fields}


def read_added_block(storage: Storage, page: Page, part: PagePart, number: int) -> pa.RecordBatch:
    block = read_block(storage, part, number)
    with parsing(storage, part.blocks):
        length = min(int.from_bytes(block[:_LENGTH_BYTES], "little"), _MAX_BLOCK_BYTES)
        batch = pa.ipc.open_stream(pa.decompress(block[_LENGTH_BYTES:], length, "zstd")).read_next_batch()
        batch.validate(full=True)  # nothing else checks its offsets before they are followed
        rows = min(part.block_rows, page.rows - number * part.block_rows)
        if len(batch) != rows or batch.schema.names != list(part.fields):
            raise ValueError
        return batch


def read_added_blocks(storage: Storage, page: Page, part: PagePart) -> pa.Table:
    numbers = range(block_count(page.rows, part.block_rows))
    return pa.Table.from_batches([read_added_block(storage, page, part, number) for number in numbers])
