"""The interfaces of sources and operators, and the values that are passed to them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple, Self

from feedline.core.table import Table
from feedline.ordering.buckets import Buckets, Shape
from feedline.ordering.windows import BlockId, SourcePartition
from feedline.storage.scratch_cache import ScratchCache


@dataclass(frozen=True)
class Requirements:
    """What the operators downstream of a point in a chain require of their input.

    Attributes:
        fields: The fields that they read. None means all.
        min_tokens: The minimum token count of a block, so that its last, partial row is negligible.
        min_records: The minimum record count of a block.
        record_multiple: Every block but the last must hold a multiple of this many records.
        has_row_function: Whether a function of unknown cost and output size runs on each row.
        optional_fields: Read in addition to `fields` if the data has them. They do not affect
            block boundaries.
    """

    fields: frozenset[str] | None = None
    min_tokens: int = 0
    min_records: int = 0
    record_multiple: int = 1
    has_row_function: bool = False
    optional_fields: frozenset[str] = frozenset()


@dataclass
class BlockContext:
    """The inputs and side outputs of the computation of one block.

    Attributes:
        block: The source, epoch and index of the block.
        scratch: The worker's cache of temporary files.
        drops: The number of dropped or truncated rows, by reason.
        stage_seconds: The elapsed time of each stage, by `Operator.label`.
        lengths: The sequence length of each output row, if the order buckets by length.
        key: Identifies the running stage in this block. A random operator hashes its seed with it.
            `cache()` rejects every operator that reads it.
        source_scope: If not empty, a source hashes its own seed with it.
    """

    block: BlockId
    scratch: ScratchCache
    drops: Counter[str] = field(default_factory=Counter)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    lengths: list[int] = field(default_factory=list)
    key: int = 0
    source_scope: str = ""


class Upstream(NamedTuple):
    """An opened source and the bound operators that follow it, up to some point of a chain."""

    reader: Reader
    operators: tuple[Operator, ...]
    compute_block: Callable[[BlockContext], Table]  # Returns a block's rows at that point.


class Reader(ABC):
    """An opened source. It is pickled and sent to the worker's compute processes.

    Attributes:
        partition: How the records of an epoch are divided into blocks.
        count: The record count of an epoch, if it is known and every block but the last holds a
            multiple of `Requirements.record_multiple` records.
        max_errors: The maximum number of corrupt records that an epoch may skip.
        nested_upstreams: The chains whose output rows are this reader's records, if any.
    """

    partition: SourcePartition
    count: int | None = None
    max_errors = 0
    nested_upstreams: tuple[Upstream, ...] = ()

    @abstractmethod
    def compute_fingerprint(self) -> tuple[str, Any]:
        """Returns a digest of the records, and builtin values that determine block boundaries."""

    def digest_mtimes(self) -> str:
        """Returns a digest of modification times, which is valid on this machine only.

        It detects edits that the samples of the fingerprint miss.
        """
        return ""

    @abstractmethod
    def read(self, context: BlockContext, /) -> Table:
        """Returns the records of `context.block`. Operators may modify them in place."""

    @abstractmethod
    def locate_record(self, context: BlockContext, record: int, /) -> str:
        """Returns the location of the block's record at index `record`. It may be slow."""

    def locate_records(self, context: BlockContext, records: list[int], /) -> list[str]:
        """Returns the location of each of the block's `records`, which are ascending indices."""
        return [self.locate_record(context, record) for record in records]

    def select_range(self, start: int, stop: int) -> Reader:
        """Returns a reader whose every block is the records `start` to `stop` of the epoch.

        A reader that has a `count` must implement it.
        """
        raise NotImplementedError

    def list_functions(self) -> list[Any]:
        """Returns the user code that `read` runs."""
        return []


class Reorder(NamedTuple):
    """A step that a random-access source applies to its record indices.

    Attributes:
        kind: A stored name. "deal" is a shuffle with the same permutation in every epoch.
        value: The seed of a shuffle, or the count of a take or repeat.
    """

    kind: Literal["shuffle", "deal", "take", "repeat"]
    value: int | None


class Source(ABC):
    """The arguments of a call that reads data. It does no I/O until it is opened."""

    # Whether its fingerprint detects every change of its records, which `cache()` requires.
    is_cacheable: ClassVar[bool] = False
    # Whether reading runs user code, which may draw from the global random generators.
    uses_global_generators: ClassVar[bool] = False
    # If it hashes a fixed seed with `BlockContext.source_scope`, a name for that seed.
    seed_name: ClassVar[str | None] = None

    @abstractmethod
    def describe(self) -> str:
        """Returns the call that created the source, for messages and `explain()`."""

    @abstractmethod
    def open(self, requirements: Requirements, /) -> Reader:
        """Lists the data, and returns a reader whose blocks depend only on it and `requirements`.

        Raises:
            OSError: The data cannot be accessed.
            PipelineError: The data is invalid.
        """

    def apply_reorder(self, step: Reorder, /) -> Self | None:
        """Returns this source with `step` applied, or None if it has no random access."""
        return None


class Scope(IntEnum):
    """How much of the stream an operator must see, which determines where it may run."""

    ONE_TO_ONE = 0  # Each input row becomes one output row.
    ROW = 1  # Each input row becomes any number of output rows.
    BLOCK = 2  # It combines adjacent rows, and may restart in each block.
    STREAM = 3  # It needs all rows, in their order.


@dataclass(frozen=True)
class Operator(ABC):
    """A pure function from a table to a table. Its dataclass fields are its arguments.

    A subclass defines `name`, `stored_names` and `apply`. The other members are traits, which the
    planner, the cache and provenance query instead of testing the class. Their defaults describe
    an operator that transforms each row independently and keeps all rows.

    An operator is planned, opened with `open` and bound with `bind` in the process that compiles
    the pipeline. It is then pickled, and compute processes call `apply`.
    """

    # Fingerprints in saved states contain `name` and `stored_names`, so neither may change.
    name: ClassVar[str]
    stored_names: ClassVar[tuple[str, ...]]  # One for each compared field, in field order.

    # Whether it cuts a record into several rows that even a preceding shuffle must separate, as
    # `pack` does. An operator that only adds rows clears `ignores_order` instead.
    splits_records: ClassVar[bool] = False
    # Whether permuting the input only permutes the output, so that a later shuffle may run first.
    ignores_order: ClassVar[bool] = True
    # Whether it only permutes the rows of a block.
    is_shuffle: ClassVar[bool] = False
    # Whether it makes batches that may span epochs, if the source does a preceding repeat itself.
    batches_across_epochs: ClassVar[bool] = False
    # Whether its output rows are the members of its input rows, which are lists.
    flattens_batches: ClassVar[bool] = False
    # Whether `Table.origin` of its output is exact. A cache replays a shuffle from the origins.
    tracks_origins: ClassVar[bool] = True
    # Whether it adds a field KEY_segmentation for each KEY in `list_layout_keys`.
    writes_segmentation: ClassVar[bool] = False
    # The maximum number of corrupt rows that an epoch may skip.
    max_errors = 0

    @abstractmethod
    def apply(self, table: Table, context: BlockContext, /) -> Table:
        """Returns the output for `table`, which is not empty, in the block of `context`.

        Raises:
            RowError: A row is invalid. The chain adds the location of its record.
        """

    def open(self) -> Self:
        """Returns this operator with its external inputs loaded, once for all processes."""
        return self

    def bind(self, upstream: Upstream) -> Self:
        """Returns this operator, specialized for the chain in which it follows `upstream`.

        One operator can be in several chains, so an override returns a modified copy.

        Raises:
            PipelineError: The operator cannot give its documented result after `upstream`.
        """
        return self

    # Planning.

    @property
    def scope(self) -> Scope:
        """How much of the stream the operator must see."""
        return Scope.ONE_TO_ONE

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the batches that the operator makes. Empty if it makes none."""
        return []

    @property
    def preserves_row_index(self) -> bool:
        """Whether output row i comes from input row i."""
        return self.scope is Scope.ONE_TO_ONE and not self.is_shuffle

    @property
    def preserves_record_ranges(self) -> bool:
        """Whether output row i comes from a range of input rows that depends only on i."""
        return self.preserves_row_index

    @property
    def shuffles_whole_block(self) -> bool:
        """Whether it is the part of a full shuffle that runs inside a block."""
        return False

    @property
    def may_precede_buffered_shuffle(self) -> bool:
        """Whether the planner may run it before a `shuffle(buffer_size=)` that it follows."""
        return self.scope is Scope.ONE_TO_ONE

    @property
    def is_undone_by_unbatch(self) -> bool:
        """Whether a following `unbatch` restores its input exactly."""
        return False

    @property
    def hint(self) -> str:
        """What the user should write instead if the operator cannot run at its position."""
        return f"Write {self.name} before it, on each input."

    def get_requirements(self, downstream: Requirements, /) -> Requirements:
        """Returns what its input must satisfy so that its output satisfies `downstream`."""
        return replace(downstream, fields=None, optional_fields=frozenset())

    def fuse_with(self, previous: Operator) -> Operator | None:
        """Returns one faster operator that equals `previous` and then this one, or None."""
        return None

    def get_member_operator(self) -> Operator | None:
        """Returns an operator that gives the same result if it runs before `batch`, or None."""
        return None

    # Randomness.

    @property
    def random_seed(self) -> int | None:
        """The seed of its per-row random numbers: its field `seed`, or None if it has none."""
        return getattr(self, "seed", None)

    @property
    def call_id(self) -> int:
        """Equal for operators that come from one call, which must draw the same numbers."""
        return id(self)

    def map_seed(self, function: Callable[[int], int]) -> Self:
        """Returns a copy whose field `seed`, which must exist, is `function(seed)`."""
        return replace(self, seed=function(self.seed))  # type: ignore[call-arg, attr-defined]

    # Length buckets.

    @property
    def measured_keys(self) -> tuple[str, ...]:
        """The fields whose lengths it reports in `BlockContext.lengths`."""
        return ()

    def get_length_probe(self) -> Operator | None:
        """Returns a substitute operator that reports lengths for fitting, or None."""
        return self if self.measured_keys else None

    def get_buckets(self) -> Buckets | None:
        """Returns the length buckets by which it makes batches, or None."""
        return None

    def replace_buckets(self, buckets: Buckets) -> Self:
        """Returns a copy that uses `buckets`. Required if `get_buckets` returns any."""
        raise NotImplementedError

    # Provenance.

    @property
    def may_reorder_members(self) -> bool:
        """Whether user code gets whole batches, and may return their members in any order."""
        return bool(self.list_functions())

    def list_layout_keys(self, table: Table) -> list[str]:
        """Returns the fields of `table` whose tokens it moves by sequence length alone.

        Provenance runs the operator again with each such token replaced by its index.
        """
        return []

    # Fingerprints and caches.

    @property
    def affects_order(self) -> bool:
        """Whether the values in its input can change the number or order of rows in the stream."""
        return self.scope > Scope.ONE_TO_ONE or bool(self.measured_keys)

    @property
    def mix_input_index(self) -> int | None:
        """The index of a mixture's input that it writes into rows. It counts with the weights."""
        return None

    @property
    def accepts_narrow_integers(self) -> bool:
        """Whether its output is the same if a cache gives it integers in their stored dtype."""
        return False

    @property
    def cache_revision(self) -> int:
        """Above 0 if a fix changed the rows but not the fingerprint. Older entries then miss."""
        return 0

    def get_arguments(self) -> dict[str, Any]:
        """Returns the compared fields by stored name, without functions.

        Defaults are omitted, so that adding a field with a default keeps saved states valid.
        """
        compared_fields = [argument for argument in fields(self) if argument.compare]
        if len(self.stored_names) != len(compared_fields):
            raise TypeError(
                f"{type(self).__name__}.stored_names has {len(self.stored_names)} names for "
                f"{len(compared_fields)} compared fields. Give it one for each."
            )
        return {
            name: value
            for name, argument in zip(self.stored_names, compared_fields, strict=True)
            if not callable(value := getattr(self, argument.name)) and value != argument.default
        }

    def get_stored_arguments(self) -> dict[str, Any]:
        """Returns `get_arguments()` for the fingerprint.

        An override replaces each object by a `StoredInstance`, so that its class can be renamed.
        """
        return self.get_arguments()

    def get_fingerprint_suffix(self, downstream: Sequence[Operator]) -> str:
        """Returns a marker for behavior that affects saved positions only given `downstream`."""
        return ""

    def list_functions(self) -> list[Callable[..., Any]]:
        """Returns the user functions among the compared fields."""
        values = (getattr(self, argument.name) for argument in fields(self) if argument.compare)
        return list(filter(callable, values))

    def list_libraries(self) -> list[str]:
        """Returns the distributions whose version can change the output."""
        return []

    # Display.

    @property
    def label(self) -> str:
        """The name of its timer, which distinguishes one `map` from another."""
        names = ", ".join(map(_format_short_name, self.list_functions()))
        return f"{self.name}({names})" if names else self.name

    def describe(self) -> str:
        """Returns the call that created the operator, for messages and `explain()`."""
        functions = map(describe_function, self.list_functions())
        arguments = (f"{name}={value!r}" for name, value in self.get_arguments().items())
        return f"{self.name}({', '.join([*functions, *arguments])})"


def is_index_preserving(operators: Iterable[Operator]) -> bool:
    """Returns whether row i after `operators` comes from record i."""
    return all(operator.preserves_row_index for operator in operators)


def describe_function(function: Any) -> str:
    """Returns the name of `function`, with its file and line if it is written in Python."""
    function = getattr(function, "func", function)  # Unwraps functools.partial.
    name = getattr(function, "__name__", type(function).__name__)
    if (code := getattr(function, "__code__", None)) is None:
        return name
    return f"{name} at {code.co_filename}:{code.co_firstlineno}"


def _format_short_name(function: Any) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"lambda at line {code.co_firstlineno}" if code and name == "<lambda>" else name
