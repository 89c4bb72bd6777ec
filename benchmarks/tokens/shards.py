"""The corpus as files: the same records in the same shards, in any of the formats."""

import functools
import os
from pathlib import Path

import numpy as np

from benchmarks import corpus, formats
from benchmarks.case import DATA_DIRECTORY
from benchmarks.vocabularies import T5, load_encoder

SHARD_COUNT, SMALL_SHARD_COUNT = 64, 2
SHARD_MB = 8
# A worker caches decompressed files. Hard links under new names make it decompress them again.
_GZIP_LINK_COUNT = 16


def sample_records(kind: str, shard: int) -> formats.Records:
    """Returns SHARD_MB of random documents, seeded by `shard`, as `kind`: "text" or "ids"."""
    pool = _load_documents() if kind == "text" else _encode_documents()
    count = round(SHARD_MB * 1e6 * len(pool) / sum(map(len, _load_documents())))
    indices = np.random.default_rng(shard).choice(len(pool), count, replace=count > len(pool))
    return [pool[index] for index in indices]


def prepare_shards(kind: str, suffix: str, small: bool) -> str:
    """Returns a glob of the shards of `kind` in the format `suffix`, written on first use.

    There are SMALL_SHARD_COUNT of them if `small`, else SHARD_COUNT.
    """
    shard_count = SMALL_SHARD_COUNT if small else SHARD_COUNT

    def write_shards(directory: Path) -> None:
        for shard in range(shard_count):
            path = directory / f"{shard:02}.{suffix}"
            formats.WRITERS[suffix](path, sample_records(kind, shard))
            if suffix.endswith("gz") and not small:
                for link_index in range(1, _GZIP_LINK_COUNT):
                    os.link(path, directory / f"{link_index}-{path.name}")

    directory = DATA_DIRECTORY / f"{kind}-{suffix}-{shard_count}"
    return f"{corpus.ensure_directory(directory, write_shards)}/*.{suffix}"


@functools.cache
def _load_documents() -> list[str]:
    return corpus.read_documents(
        corpus.list_text_files(corpus.fetch_debian_docs(DATA_DIRECTORY / "debian"))
    )


@functools.cache
def _encode_documents() -> list[np.ndarray]:
    return [np.append(ids, np.int32(T5.eos)) for ids in load_encoder(T5)(_load_documents())]
