"""Writers of one shard, by file suffix. A shard is a list of text, bytes or int32 arrays."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np

Records = list[str] | list[bytes] | list[np.ndarray]

ROW_GROUP_RECORDS = 600  # about 2 MB


def write_jsonl(path: Path, records: Records) -> None:
    """Writes the texts in `records` to `path` as JSON lines."""
    path.write_bytes(_encode_json_lines(records))


def write_gzip_jsonl(path: Path, records: Records) -> None:
    """Writes the texts in `records` to `path` as gzipped JSON lines."""
    path.write_bytes(gzip.compress(_encode_json_lines(records), compresslevel=6, mtime=0))


def write_parquet(path: Path, records: Records) -> None:
    """Writes `records` to `path` as one uncompressed column, "text" or "tokens"."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if isinstance(records[0], str):
        table = pa.table({"text": records})
    else:
        table = pa.table({"tokens": pa.array(records, pa.list_(pa.int32()))})
    pq.write_table(
        table, path, row_group_size=ROW_GROUP_RECORDS, compression="none", use_dictionary=False
    )


def write_tfrecord(path: Path, records: Records) -> None:
    """Writes the raw bytes of `records` to the TFRecord file `path`."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(_encode_record(record))


def write_array_record(path: Path, records: Records) -> None:
    """Writes the raw bytes of `records` to the ArrayRecord file `path`."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
    for record in records:
        writer.write(_encode_record(record))
    writer.close()


def write_examples(path: Path, records: list[np.ndarray]) -> None:
    """Writes the ids in `records` to the TFRecord file `path`, as tf.train.Examples."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            example = tf.train.Example()
            example.features.feature["tokens"].int64_list.value.extend(record.tolist())
            writer.write(example.SerializeToString())


def write_megatron(path: Path, records: list[np.ndarray]) -> None:
    """Writes the index of `records` to `path`, and their tokens to the matching .bin file."""
    lengths, count = np.array(list(map(len, records)), "<i4"), len(records)
    arrays = (lengths, 2 * (np.cumsum(lengths, dtype="<i8") - lengths), np.arange(count + 1))
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
    path.write_bytes(header + b"".join(array.tobytes() for array in arrays))
    np.concatenate(records).astype("<u2").tofile(path.with_suffix(".bin"))


def write_mapped(path: Path, records: Records) -> None:
    """Writes the concatenated `records` to `path`, and their end offsets to `path`.npy."""
    parts = list(map(_encode_record, records))
    path.write_bytes(b"".join(parts))
    np.save(f"{path}.npy", np.cumsum(list(map(len, parts))))


WRITERS = {
    "example.tfrecord": write_examples,
    "idx": write_megatron,
    "mapped": write_mapped,
    "jsonl": write_jsonl,
    "jsonl.gz": write_gzip_jsonl,
    "parquet": write_parquet,
    "tfrecord": write_tfrecord,
    "array_record": write_array_record,
}


def _encode_json_lines(records: Records) -> bytes:
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in records)
    return "".join(lines).encode()


def _encode_record(record: str | bytes | np.ndarray) -> bytes:
    """Returns raw UTF-8 or uint16, so that a peer has no tf.train.Example to parse."""
    if isinstance(record, bytes):
        return record
    return record.encode() if isinstance(record, str) else record.astype("<u2").tobytes()
