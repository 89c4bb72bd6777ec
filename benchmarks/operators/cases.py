"""The operator cases. Grain runs in the trainer's process, and with one process per core."""

import itertools

import numpy as np

from benchmarks import operators
from benchmarks.case import Case, Entry, OutputMismatchError, Target
from benchmarks.operators import BATCH_SIZE, SMALL_ROW_BATCH_SIZE, SOURCE_COUNT, generate_documents
from benchmarks.systems import in_feedline

_MIXTURE_BATCH_COUNT = 300


def _get_tokens(batch) -> np.ndarray:
    return np.asarray(batch["t"] if "t" in batch else batch["inputs"])


def _count_tokens(batch) -> int:
    return int(np.count_nonzero(_get_tokens(batch)))


def _check_tokens(entry: Entry, batches) -> str:
    counts = sum(np.bincount(_get_tokens(batch).ravel(), None, 2**15) for batch in batches)
    expected = np.bincount(np.concatenate([row["t"] for row in generate_documents()]), None, 2**15)
    if mismatch_count := np.abs(counts - expected)[2:].sum():
        raise OutputMismatchError(f"id counts differ by {mismatch_count / expected.sum():.1%}")
    return "same tokens"


def _check_proportions(entry: Entry, batches) -> str:
    """Each row must be a complete document, and each source's fraction must match its weight."""
    source_by_document = {
        row["t"].tobytes(): index % SOURCE_COUNT for index, row in enumerate(generate_documents())
    }
    rows = (
        row
        for batch in itertools.islice(batches, _MIXTURE_BATCH_COUNT)
        for row in _get_tokens(batch)
    )
    counts = np.bincount([source_by_document[row[row > 0].tobytes()] for row in rows])
    weights = 1 + np.arange(SOURCE_COUNT)
    if (deviation := np.abs(counts / counts.sum() - weights / weights.sum()).sum()) > 0.02:
        raise OutputMismatchError(f"shares differ by {deviation:.1%}")
    return "same shares"


def _list_valid_values(batch, column) -> list:
    valid = np.asarray(batch["valid"]) if "valid" in batch else ...
    return np.asarray(column)[valid].tolist()


def _check_pairs(entry: Entry, batches) -> str:
    count, pairs = operators.get_range_size(once=True), []
    for batch in batches:
        columns = batch if isinstance(batch, dict) else {"value": batch}
        pairs += zip(
            *(_list_valid_values(columns, column) for column in columns["value"]), strict=True
        )
    expected = {(index, count + index) for index in range(count)}
    if len(pairs) != count * 3 // 2 or set(pairs) != expected:
        raise OutputMismatchError("other pairs")
    return "same rows"


def _check_rows(entry: Entry, batches) -> str:
    input_rows = map(operators.compute_features, range(operators.get_range_size(once=True)))
    actual = (
        zip(
            _list_valid_values(batch, batch["y"]),
            _list_valid_values(batch, batch["x"]),
            strict=True,
        )
        for batch in batches
    )
    expected = [(row["y"], row["x"]) for row in input_rows if operators.passes_filter(row)]
    if sorted(itertools.chain(*actual)) != expected:
        raise OutputMismatchError("other rows")
    return "same rows"


def _make_case(name: str, batch_size: int | None, check) -> Case:
    entries = [
        in_feedline.make_entry("feedline", f"operators.in_feedline:{name}", batch_size, warmup=2),
        *(
            Entry(
                label,
                "operators.in_grain:start_system",
                {"name": name, "parallel": parallel},
                warmup=1,
            )
            for label, parallel in (("grain", False), ("grain-processes", True))
        ),
    ]
    unit_and_counter = (
        ("row", lambda _: SMALL_ROW_BATCH_SIZE)
        if batch_size == SMALL_ROW_BATCH_SIZE
        else ("token", _count_tokens)
    )
    return Case(name, *unit_and_counter, entries, [Target("feedline", ("grain*",), 2)], check)


CASES = [
    _make_case("buckets", None, _check_tokens),
    _make_case("whole_packing", BATCH_SIZE, _check_tokens),
    _make_case("split_packing", BATCH_SIZE, _check_tokens),
    _make_case("mlperf", BATCH_SIZE, _check_tokens),
    _make_case("mixture", BATCH_SIZE, _check_proportions),
    _make_case("per_row", SMALL_ROW_BATCH_SIZE, _check_rows),
    _make_case("combining", SMALL_ROW_BATCH_SIZE, _check_pairs),
]
