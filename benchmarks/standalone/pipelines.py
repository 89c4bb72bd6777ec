"""Every operator on tiny and on large records, and every reader. Workers serve this file."""

import numpy as np

from benchmarks import operators, transport
from benchmarks.readers.in_feedline import SOURCES
from benchmarks.vocabularies import GPT2
from feedline import pipeline as fp

# Tokens per record, and record count.
SIZES = {"tiny": (8, 20_000), "large": (65_536, 128)}


def _return_row(row):
    return row


def _is_odd(row) -> bool:
    return bool(row["k"] % 2)


def _add_jitter(row, rng):
    return {**row, "k": row["k"] + int(rng.integers(9))}


def _duplicate_row(row):
    return [row, row]


def _make_text(row):
    return {"t": "a word or two " * (len(row["t"]) // 4)}


class _Dataset:
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


# Each takes the records, a pipeline of them, and their length in tokens.
OPERATORS = {
    "from_items": lambda records, rows, length: rows,
    "dataset": lambda records, rows, length: fp.from_items(_Dataset(records)),
    "from_shards": lambda records, rows, length: fp.from_shards(
        lambda index, _: records[index::16], 16
    ),
    "shuffle": lambda records, rows, length: rows.shuffle(),
    "shuffle_buffer": lambda records, rows, length: rows.filter(_is_odd).shuffle(buffer_size=64),
    "map": lambda records, rows, length: rows.map(_return_row),
    "random_map": lambda records, rows, length: rows.random_map(_add_jitter),
    "filter": lambda records, rows, length: rows.filter(_is_odd),
    "flat_map": lambda records, rows, length: rows.flat_map(_duplicate_row),
    "map_columns": lambda records, rows, length: rows.map_columns(_return_row),
    "rekey": lambda records, rows, length: rows.rekey({"u": "t"}),
    "tokenize": lambda records, rows, length: (
        rows.map(_make_text).tokenize("t", GPT2.download()).pad("t", length + 1)
    ),
    "pack": lambda records, rows, length: rows.pack("t", 2 * length).next_token("t"),
    "pack_whole": lambda records, rows, length: rows.pack("t", 2 * length, split=False),
    "split": lambda records, rows, length: rows.split("t", length // 2).pad("t", length // 2),
    "pad": lambda records, rows, length: rows.pad("t", 2 * length),
    "unbatch": lambda records, rows, length: rows.batch(4).map(_return_row).unbatch(),
    "groupby": lambda records, rows, length: rows.groupby(
        _is_odd, group_size=4, per_block=True
    ).unbatch(),
    "concat": lambda records, rows, length: rows.take(100) + rows,
    "mux": lambda records, rows, length: rows.mux(rows, rows),
    "mix": lambda records, rows, length: fp.mix({"a": rows, "b": rows.shuffle()}, {"a": 1, "b": 3}),
    "zip": lambda records, rows, length: rows.zip(rows),
    "demux": lambda records, rows, length: rows.demux(2, _is_odd)[0],
}


def operator(name: str, size: str) -> fp.Pipeline:
    """Applies the operator `name` to endless records of `size`, "tiny" or "large"."""
    length, count = SIZES[size]
    tokens = np.random.default_rng(0).integers(2, 32_000, (count, length), np.int32)
    records = [{"k": index, "t": row} for index, row in enumerate(tokens)]
    return OPERATORS[name](records, fp.from_items(records), length).repeat()


def reader(name: str, paths: list[str]) -> fp.Pipeline:
    """Reads `paths` endlessly, in the format `name`."""
    return SOURCES[name](paths).repeat()


def packed_files(pattern: str, sources: int) -> fp.Pipeline:
    """Mixes `sources` differently shuffled readers of `pattern`, packed into rows."""
    rows = (
        fp.read_parquet(pattern).shuffle(seed=index).pack("tokens", 2048)
        for index in range(sources)
    )
    inputs = {str(index): source.next_token("tokens").repeat() for index, source in enumerate(rows)}
    return fp.mix(inputs, dict.fromkeys(inputs, 1)) if sources > 1 else inputs["0"]


def packed_documents() -> fp.Pipeline:
    """Endless packed rows of the in-memory documents."""
    documents = fp.from_items(operators.generate_documents()).shuffle().repeat()
    return documents.pack("t", operators.LENGTH).next_token("t")


def pixels() -> fp.Pipeline:
    """Endless shuffled images from memory."""
    return fp.from_items(np.concatenate(transport.generate_batches("large"))).shuffle().repeat()
