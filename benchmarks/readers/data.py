"""The benchmark's files, written once from the corpus."""

import csv
import functools
import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from benchmarks import corpus, formats

SHARD_COUNT, DOCUMENTS_PER_SHARD = 4, 2400  # About 8 MB of text each.
FLAT_RECORD_TOKENS = 2048  # Tokens in a record of a flat file.
GZIP_BYTES, ROW_GROUP_BYTES = 300e6, 1e9


def make_token_ids(text: str) -> np.ndarray:
    """Returns synthetic ids for `text`, with about a tokenizer's count and skew to small values."""
    words = np.frombuffer(text.encode().ljust(4), "<u4", max(len(text) // 4, 1))
    return ((words % 31991) >> (words % 7)).astype(np.int32)


def _write_text(path: Path, texts: list[str]) -> None:
    path.write_text("".join(" ".join(text.split()) + "\n" for text in texts))


def _write_csv(path: Path, texts: list[str]) -> None:
    with path.open("w", newline="") as output:
        csv.writer(output).writerows([("id", "text"), *enumerate(texts)])


def _write_numeric_csv(path: Path, texts: list[str]) -> None:
    table = np.random.default_rng(0).normal(size=(10 * len(texts), 16))
    header = ",".join(f"x{index}" for index in range(16))
    np.savetxt(path, table, "%.5f", ",", header=header, comments="")


def _make_tfrecord_writer(make_rows: Callable[[list[str]], Iterator[dict]], compression: str = ""):
    def write_shard(path: Path, texts: list[str]) -> None:
        import tensorflow as tf

        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for row in make_rows(texts):
                example = tf.train.Example()
                for name, value in row.items():
                    feature = example.features.feature[name]
                    if isinstance(value, str):
                        feature.bytes_list.value.append(value.encode())
                    else:
                        feature.int64_list.value.extend(np.atleast_1d(value).tolist())
                writer.write(example.SerializeToString())

    return write_shard


def _make_document_rows(texts: list[str]) -> Iterator[dict]:
    return ({"id": index, "text": text} for index, text in enumerate(texts))


def _make_sentence_rows(texts: list[str]) -> Iterator[dict]:
    return _make_document_rows([line for text in texts for line in text.splitlines()[:12]])


def _write_arrow(path: Path, texts: list[str]) -> None:
    table = pa.table({"text": texts})
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 1000)  # As Hugging Face does.


def _write_tar(path: Path, texts: list[str]) -> None:
    with tarfile.open(path, "w") as archive:
        for index, text in enumerate(texts):
            for field, data in (("txt", text.encode()), ("cls", b"%d" % index)):
                info = tarfile.TarInfo(f"{index:06}.{field}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))


def _write_megatron(path: Path, texts: list[str]) -> None:
    formats.write_megatron(path, list(map(make_token_ids, texts)))


def _write_flat_tokens(path: Path, texts: list[str]) -> None:
    ids = np.concatenate(list(map(make_token_ids, texts))).astype("<u2")
    ids[: len(ids) // FLAT_RECORD_TOKENS * FLAT_RECORD_TOKENS].tofile(path)


# By the files' suffix.
WRITERS = {
    "txt": _write_text,
    "jsonl": formats.write_jsonl,
    "jsonl.gz": formats.write_gzip_jsonl,
    "text.csv": _write_csv,
    "numbers.csv": _write_numeric_csv,
    "text.parquet": formats.write_parquet,
    "ids.parquet": lambda path, texts: formats.write_parquet(
        path, list(map(make_token_ids, texts))
    ),
    "text.tfrecord": _make_tfrecord_writer(_make_document_rows),
    "text.tfrecord.gz": _make_tfrecord_writer(_make_document_rows, "GZIP"),
    "short.tfrecord": _make_tfrecord_writer(_make_sentence_rows),
    "ids.tfrecord": _make_tfrecord_writer(
        lambda texts: ({"tokens": make_token_ids(text)} for text in texts)
    ),
    "array_record": formats.write_array_record,
    "arrow": _write_arrow,
    "tar": _write_tar,
    "idx": _write_megatron,
    "tokens": _write_flat_tokens,
}


class BenchmarkFiles:
    """Benchmark files in `directory`, generated on first use from `corpus_directory`."""

    def __init__(self, corpus_directory: Path, directory: Path):
        self._corpus_directory, self._directory = corpus_directory, directory

    def prepare_shards(self, suffix: str) -> list[str]:
        """Returns the paths of the shards in the format `suffix`."""

        def write_files(directory: Path) -> None:
            for shard in range(SHARD_COUNT):
                WRITERS[suffix](directory / f"{shard}.{suffix}", self._sample_documents(shard))

        return sorted(map(str, self._ensure_subdirectory(suffix, write_files).glob(f"*.{suffix}")))

    def link_shards(self, suffix: str, count: int) -> str:
        """Returns a glob of `count` hard links to the shards in the format `suffix`."""
        originals = [Path(path) for path in self.prepare_shards(suffix)]

        def write_files(directory: Path) -> None:
            for index in range(count):
                original = originals[index % SHARD_COUNT]
                os.link(original, link := directory / f"{index:05}.{suffix}")
                if suffix == "idx":
                    os.link(original.with_suffix(".bin"), link.with_suffix(".bin"))

        return str(self._ensure_subdirectory(f"{suffix}-{count}", write_files) / f"*.{suffix}")

    def prepare_large_gzip(self) -> str:
        """Returns the path of one gzipped JSON lines file of GZIP_BYTES."""

        def write_files(directory: Path) -> None:
            with (directory / "one.jsonl.gz").open("wb") as raw, igzip.open(raw, "wt") as output:
                while raw.tell() < GZIP_BYTES:
                    output.writelines(
                        json.dumps({"text": text}) + "\n"
                        for text in self._sample_documents(raw.tell())
                    )

        return str(self._ensure_subdirectory("large-gzip", write_files) / "one.jsonl.gz")

    def prepare_large_row_group(self) -> str:
        """Returns the path of a Parquet file with one row group of ROW_GROUP_BYTES."""

        def write_files(directory: Path) -> None:
            chunks, size = [], 0
            while size < ROW_GROUP_BYTES:
                chunks.append(pa.array(self._sample_documents(size)))
                size += chunks[-1].nbytes
            table = pa.table({"text": pa.chunked_array(chunks)})
            pq.write_table(table, directory / "one.parquet", row_group_size=len(table))

        return str(self._ensure_subdirectory("large-row-group", write_files) / "one.parquet")

    @functools.cached_property
    def _documents(self) -> list[str]:
        return corpus.read_documents(corpus.list_text_files(self._corpus_directory))

    def _sample_documents(self, seed: int) -> list[str]:
        indices = np.random.default_rng(seed).integers(
            len(self._documents), size=DOCUMENTS_PER_SHARD
        )
        return [self._documents[index] for index in indices]

    def _ensure_subdirectory(self, name: str, write_files: Callable[[Path], None]) -> Path:
        return corpus.ensure_directory(self._directory / name, write_files)
