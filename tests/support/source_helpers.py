"""Helpers for the tests of file formats: minimal file writers, and functions that read a source."""

import io
import struct
import tarfile
import tempfile
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest

from feedline import pipeline as fp
from feedline.execution.in_process import InProcessRun
from feedline.pipeline.pipeline import open_program
from feedline.storage.scratch_cache import ScratchCache
from harness import to_python


def write_file(path, data):
    """Writes the text or bytes `data` to `path` and its new parents. Returns the path string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return str(path)


def read_rows(pipeline):
    return to_python(list(pipeline))


def read_rows_and_drops(pipeline):
    """Returns the rows of an in-process run of `pipeline`, and its drop counts by reason."""
    with tempfile.TemporaryDirectory() as directory:
        run = InProcessRun(open_program(pipeline), ScratchCache(Path(directory)))
        rows = [row for elements in run.iterate_elements() for row in run.resolve_rows(elements)]
    return to_python(rows), dict(run.drops)


def count_blocks(pipeline):
    return open_program(pipeline).partitions[0].block_count


def get_error_message(pipeline):
    """Returns the message of the PipelineError that reading `pipeline` must raise."""
    with pytest.raises(fp.PipelineError) as caught:
        list(pipeline)
    return str(caught.value)


def make_failing_function(field, value):
    """Returns a row function that raises ValueError for rows whose `field` equals `value`."""

    def check_row(row):
        if to_python(row[field]) == value:
            raise ValueError("this one")
        return row

    return check_row


def frame_record(record):
    """Returns `record` in TFRecord framing. The slow tests compare it with TensorFlow's."""

    def compute_checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)

    length = struct.pack("<Q", len(record))
    return length + compute_checksum(length) + record + compute_checksum(record)


def make_example(**features):
    """Returns a serialized tf.train.Example of `features`: lists of bytes, floats or ints."""

    def encode_varint(value):
        value &= 2**64 - 1
        return (
            bytes([value])
            if value < 128
            else bytes([value & 127 | 128]) + encode_varint(value >> 7)
        )

    def encode_field(field_number, data):
        return encode_varint(field_number << 3 | 2) + encode_varint(len(data)) + data

    def encode_feature(values):
        if values and isinstance(values[0], bytes):
            return encode_field(1, b"".join(encode_field(1, value) for value in values))
        if values and isinstance(values[0], float):
            return encode_field(2, encode_field(1, struct.pack(f"<{len(values)}f", *values)))
        return encode_field(
            3, encode_field(1, b"".join(map(encode_varint, values))) if values else b""
        )

    entries = (
        encode_field(1, name.encode()) + encode_field(2, encode_feature(values))
        for name, values in features.items()
    )
    return encode_field(1, b"".join(encode_field(1, entry) for entry in entries))


def make_tar(members, archive_format=tarfile.PAX_FORMAT):
    """Returns a tar in `archive_format` of (name, bytes) `members`. None marks a directory."""
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", format=archive_format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = (
                len(data or b""),
                1.5 if archive_format == tarfile.PAX_FORMAT else 1,
            )
            info.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(data or b""))
    return output.getvalue()


def make_arrow_file(table, ipc_format, compression=None, batch_rows=16):
    """Returns `table` in the `ipc_format` "file" or "stream", in batches of `batch_rows`."""
    output, options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression=compression)
    with getattr(pa.ipc, f"new_{ipc_format}")(output, table.schema, options=options) as writer:
        writer.write_table(table, batch_rows)
    return output.getvalue()


def make_array_record(records, options="group_size:1"):
    """Returns an ArrayRecord file of `records`, written with the writer's `options`."""
    from array_record.python.array_record_module import ArrayRecordWriter

    with tempfile.NamedTemporaryFile() as file:
        writer = ArrayRecordWriter(file.name, options)
        for record in records:
            writer.write(record)
        writer.close()
        return Path(file.name).read_bytes()


def make_megatron_files(documents, dtype="<u2"):
    """Returns Megatron's .idx and .bin for `documents`, each a list of `dtype` sequences."""
    sequences = [np.array(ids, dtype) for document in documents for ids in document]
    dtype_code = {"<u2": 8, "<i4": 4}[dtype]
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, dtype_code, len(sequences), len(documents) + 1)
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    pointers = np.cumsum([0, *(ids.nbytes for ids in sequences)], dtype="<i8")[:-1]
    document_starts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    index = header + lengths.tobytes() + pointers.tobytes() + document_starts.tobytes()
    return index, b"".join(ids.tobytes() for ids in sequences)
