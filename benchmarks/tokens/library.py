"""The tokenizer's library alone, on strings that are already in memory."""

import functools
import glob
import itertools
import json
from pathlib import Path

from benchmarks import bound, processes
from benchmarks.vocabularies import VOCABULARIES, load_encoder

FILES_PER_PROCESS = 8  # Per process: enough text that it does not fit in the CPU's caches
DOCUMENTS_PER_CHUNK = 64


def measure_bound(vocabulary: str, pattern: str, warmup: float, seconds: float) -> dict[str, float]:
    """Returns the metrics of `vocabulary` on `pattern`, over `seconds` after `warmup`."""
    return bound.measure_on_all_cores(
        functools.partial(_make_step, vocabulary, pattern), warmup, seconds
    )


def _make_step(vocabulary: str, pattern: str, core_index: int):
    files = sorted(glob.glob(pattern))[core_index :: processes.count_cores()][:FILES_PER_PROCESS]
    lines = (line for file in files for line in Path(file).read_bytes().splitlines())
    texts = [json.loads(line)["text"] for line in lines]
    chunks = itertools.cycle(
        [
            texts[start : start + DOCUMENTS_PER_CHUNK]
            for start in range(0, len(texts), DOCUMENTS_PER_CHUNK)
        ]
    )
    encode = load_encoder(VOCABULARIES[vocabulary])

    def encode_chunk() -> int:
        documents = encode(next(chunks))
        return sum(map(len, documents)) + len(documents)  # The others count an EOS too.

    return encode_chunk
