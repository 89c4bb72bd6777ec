"""The cases on batches of 19 MB and of 4 KB."""

import functools

import numpy as np

from benchmarks.case import Case, Entry, OutputMismatchError, Target
from benchmarks.systems import in_feedline
from benchmarks.transport import SHAPES, generate_batches


def _check_batches(size: str, entry: Entry, stream) -> str:
    actual = [batch["value"] if isinstance(batch, dict) else batch for batch in stream]
    if sorted(np.asarray(batch).tobytes() for batch in actual) != sorted(
        batch.tobytes() for batch in generate_batches(size)
    ):
        raise OutputMismatchError("other batches")
    return "same batches"


def _make_case(
    size: str, unit: str, units_per_batch: int, extra_entries: list[Entry], targets: list[Target]
) -> Case:
    service = Entry("tfdata-service", "transport.in_tfdata:start_system", {"size": size})
    entries = [_make_feedline_entry("feedline", size), service, *extra_entries]
    return Case(
        size,
        unit,
        lambda _: units_per_batch,
        entries,
        targets,
        functools.partial(_check_batches, size),
    )


def _make_feedline_entry(name: str, size: str, **settings) -> Entry:
    batch_size = SHAPES[size][0][0]
    return in_feedline.make_entry(
        name, "transport.in_feedline:rows", batch_size, {"size": size}, **settings
    )


CASES = [
    _make_case(
        "large",
        "byte",
        int(np.prod(SHAPES["large"][0])),
        [
            _make_feedline_entry("feedline-embedded", "large", interface="embedded"),
            Entry("bound-grpcio", "transport.bare_grpc:measure_bound"),
        ],
        [
            Target("feedline", ("bound*",), 0.8),
            Target("feedline", ("tfdata-service*",), 1),
            Target("feedline-embedded", ("tfdata-service*",), 2),
        ],
    ),
    _make_case("small", "step", 1, [], [Target("feedline", ("tfdata-service*",), 10)]),
]
