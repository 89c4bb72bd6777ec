"""A benchmark case: one workload, the systems that run it, and Feedline's targets."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

DATA_DIRECTORY = Path(__file__).resolve().with_name("data")

Batch = dict[str, Any]
UnitCounter = Callable[[Batch], int]


@dataclass(frozen=True)
class Entry:
    """One system's implementation of a case.

    `function` is a "module:name" under benchmarks, imported only in the process that times it. It
    is a context manager that starts the system's servers, and yields a function that opens the
    stream: endless batches, or with `once=True` one epoch. A bound produces no batches. Its
    function takes `warmup` and `seconds`, and returns its metrics.
    """

    name: str
    function: str
    args: dict[str, Any] = field(default_factory=dict)
    files: str = ""  # The file format that it reads, if any.
    warmup: float = 2  # Untimed seconds after the first batch.
    is_exact: bool = True

    @property
    def is_bound(self) -> bool:
        return self.name.startswith("bound")

    def call_function(self, pattern: str, **options: Any) -> Any:
        """Returns the result of `function` on `args`, `options` and, with `files`, `pattern`."""
        module, name = self.function.split(":")
        function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        return function(**self.args, **({"pattern": pattern} if self.files else {}), **options)


class Target(NamedTuple):
    """The entry `subject` must reach `ratio` times the best `metric` among `baselines`."""

    subject: str
    baselines: tuple[str, ...]  # Glob patterns of entry names.
    ratio: float
    metric: str = "rate"  # Or "trainer_cpu", for which `ratio` is an upper limit.


PEERS = ("tfdata*", "grain*", "pytorch")


class OutputMismatchError(Exception):
    """The batches are well formed, but their contents differ from the input records."""


@dataclass(frozen=True)
class Case:
    """One workload. `count` returns the number of `unit`s in a batch."""

    name: str
    unit: str  # What is counted, in the singular.
    count: UnitCounter
    entries: list[Entry]
    targets: list[Target]
    # Describes how one epoch of an entry compares with the records. Raises if they differ.
    check: Callable[[Entry, Iterator[Batch]], str]
    # Takes a format and `once`. Writes the files if missing (fewer if `once`); returns their glob.
    files: Callable[[str, bool], str] = lambda *_: ""
