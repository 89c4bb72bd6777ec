"""The cases in Feedline. The benchmark's workers serve this file."""

import os

from benchmarks.vocabularies import VOCABULARIES
from feedline import pipeline as fp

_READERS = {
    "parquet": fp.read_parquet,
    "tfrecord": lambda pattern: fp.read_tfrecord(pattern, features={"tokens": list[int]}),
    "idx": fp.read_megatron,
    "jsonl": fp.read_jsonl,
    "gz": fp.read_jsonl,
}


def packed(
    pattern: str,
    vocabulary: str = "",
    length: int = 2048,
    cache: bool = False,
    seed: int = 0,
    once: bool = True,
) -> fp.Pipeline:
    """Shuffles and packs the documents of `pattern`.

    Args:
        pattern: The files. Their suffix selects the reader.
        vocabulary: A key of VOCABULARIES, or "" if the files contain token ids.
        length: Tokens per row.
        cache: Whether to cache the tokenized documents.
        seed: The shuffle's seed.
        once: Whether to stop after one epoch.
    """
    read = _READERS[pattern.rpartition(".")[2]]
    documents = read(pattern).shuffle(seed=seed).repeat(1 if once else None)
    if vocabulary:
        tokenizer = VOCABULARIES[vocabulary].download()
        documents = documents.tokenize("text", tokenizer, into="tokens", eos=True)
    if cache:
        documents = documents.cache(os.path.join(os.environ["BENCHMARK_TMP"], "cache"))
    return documents.pack("tokens", length).next_token("tokens")


def shuffled(pattern: str) -> fp.Pipeline:
    """The labels of the JSON lines in `pattern`, shuffled."""
    return fp.read_jsonl(pattern).shuffle(seed=0).rekey({"label": "label"})
