"""The same files in tf.data, or in Grain where that has no reader. Both read in large batches."""

import json
from collections.abc import Iterator

import grain
import numpy as np
import pyarrow as pa
import tensorflow as tf
import webdataset

from benchmarks.readers.data import FLAT_RECORD_TOKENS

BATCH_SIZE = 512
BUFFER_BYTES = 1 << 20


def _detect_compression(paths: list[str]) -> str:
    return "GZIP" if paths[0].endswith(".gz") else ""


def _read_lines(paths):
    return tf.data.TextLineDataset(paths, _detect_compression(paths), BUFFER_BYTES).batch(
        BATCH_SIZE
    )


class _JsonLines:
    """TensorFlow has no JSON parser."""

    def __init__(self, paths):
        self._lines = _read_lines(paths)

    def __iter__(self):
        return ([json.loads(line)["text"] for line in batch.numpy()] for batch in self._lines)


def _make_csv_reader(*types):
    def read(paths):
        records = tf.data.experimental.CsvDataset(
            paths, types, buffer_size=BUFFER_BYTES, header=True
        )
        return records.batch(BATCH_SIZE)

    return read


def _make_example_reader(**features):
    def read(paths):
        records = tf.data.TFRecordDataset(paths, _detect_compression(paths), BUFFER_BYTES).batch(
            BATCH_SIZE
        )
        return records.map(lambda batch: tf.io.parse_example(batch, features))

    return read


def _read_flat_tokens(paths):
    """Reads sequentially, as tf.data has no random access."""
    records = tf.data.FixedLengthRecordDataset(
        paths, 2 * FLAT_RECORD_TOKENS, buffer_size=BUFFER_BYTES
    ).batch(BATCH_SIZE)
    return records.map(lambda batch: tf.cast(tf.io.decode_raw(batch, tf.uint16), tf.int32))


def _read_parquet(paths):
    files = grain.MapDataset.source(paths).map(grain.experimental.ParquetIterDataset)
    return grain.experimental.InterleaveIterDataset(files, cycle_length=1).batch(
        BATCH_SIZE, batch_fn=list
    )


def _read_shuffled(source):
    # Threads only slow down reads from memory.
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = grain.MapDataset.source(source).shuffle(0).batch(BATCH_SIZE, batch_fn=list)
    return batches.to_iter_dataset(options)


class _ArrowRows:
    def __init__(self, paths):
        tables = (pa.ipc.open_stream(pa.memory_map(path)).read_all() for path in paths)
        self._texts = pa.concat_tables(tables)["text"]

    def __len__(self):
        return len(self._texts)

    def __getitem__(self, index):
        return {"text": self._texts[index].as_py()}


class _MegatronDocuments:
    def __init__(self, paths):
        self._spans = []
        for path in paths:
            tokens = np.asarray(np.memmap(path.removesuffix("idx") + "bin", "<u2", "r"))
            (count,) = np.fromfile(path, "<i8", 1, offset=18)
            lengths = np.fromfile(path, "<i4", count, offset=34)
            self._spans += np.split(tokens, np.cumsum(lengths)[:-1])

    def __len__(self):
        return len(self._spans)

    def __getitem__(self, index):
        return {"tokens": self._spans[index].astype(np.int32)}


def _read_tar(paths):
    samples = webdataset.WebDataset(paths, shardshuffle=False).decode()
    return samples.batched(BATCH_SIZE, collation_fn=list)


_read_text_examples = _make_example_reader(
    id=tf.io.FixedLenFeature([], tf.int64), text=tf.io.FixedLenFeature([], tf.string)
)

PEERS = {
    "txt": ("tf.data", _read_lines),
    "jsonl": ("tf.data and json", _JsonLines),
    "jsonl.gz": ("tf.data and json", _JsonLines),
    "text.csv": ("tf.data", _make_csv_reader(tf.int64, tf.string)),
    "numbers.csv": ("tf.data", _make_csv_reader(*[tf.float64] * 16)),
    "text.parquet": ("Grain", _read_parquet),
    "ids.parquet": ("Grain", _read_parquet),
    "text.tfrecord": ("tf.data", _read_text_examples),
    "text.tfrecord.gz": ("tf.data", _read_text_examples),
    "short.tfrecord": ("tf.data", _read_text_examples),
    "ids.tfrecord": ("tf.data", _make_example_reader(tokens=tf.io.RaggedFeature(tf.int64))),
    "array_record": (
        "Grain",
        lambda paths: _read_shuffled(grain.sources.ArrayRecordDataSource(paths)),
    ),
    "arrow": ("Grain", lambda paths: _read_shuffled(_ArrowRows(paths))),
    "tar": ("webdataset", _read_tar),
    "idx": ("Grain", lambda paths: _read_shuffled(_MegatronDocuments(paths))),
    "tokens": ("tf.data, in order", _read_flat_tokens),
}


def read_epochs(suffix: str, paths: list[str]) -> Iterator[int]:
    """Reads one epoch of `paths`, in the format `suffix`, per item. Yields its record count."""
    batches = PEERS[suffix][1](paths)
    while True:
        yield sum(map(_count_records, batches))


def _count_records(batch) -> int:
    return len(batch) if isinstance(batch, list) else int(tf.nest.flatten(batch)[0].shape[0])
