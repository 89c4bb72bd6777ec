"""The interface of columns that consist of several arrays, and its two implementations.

A leaf column is a NumPy array, a list of Python values, or a `CompositeColumn`: `Ragged` for rows
of different lengths, and `Packed` for arrays that are derived from the segment lengths of packed
rows. Callers do not test for these classes. They use the functions below, which accept any column:

    To                                          Call
    test whether row lengths can vary           has_variable_length(column)
    get the row lengths, if they are stored     get_row_lengths(column)
    get an independent copy                     copy_column(column)
    derive next-token targets without arrays    derive_targets(segmentation, tokens)
    convert, select or concatenate rows         as_dense, as_ragged, to_rows, take_rows and
                                                concat_columns in `feedline.core.table`

A slot is a column as a worker stores and sends it: an array or a `Ragged`. For slots,
`feedline.protocol.slots` has:

    list the arrays, and rebuild the slot       split_slot(slot), join_slot(arrays)
    read or replace the values                  get_values(slot), replace_values(slot, values)
    compute the size of rows on the wire        get_fixed_row_bytes, compute_variable_row_bytes

`Field.slot_kinds` in `feedline.protocol.schema` tells what each slot of a field holds, and
`feedline.protocol.framing` lays arrays out in one buffer.

To add a column type, define a frozen dataclass here that inherits from `CompositeColumn`, with a
new `cache_tag` and the four abstract methods. Operators, the cache and the wire then support it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.common.hashing import Indices

Array = NDArray[Any]
PackedKind = Literal["segmentation", "position", "targets", "targets_segmentation"]

# Above this mean row length, copying row by row is faster than building an index of every value.
_LONG_ROW_LENGTH = 128


def view_as_bytes(array: Array) -> memoryview:
    """Returns the bytes of `array` in C order. They are copied only if it is not contiguous."""
    # Through uint8, because bfloat16 and dates do not support the buffer protocol.
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def compute_offsets(lengths: Array | Sequence[int]) -> Indices:
    """Returns the cumulative sums of `lengths`, preceded by 0, as int64."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def expand_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Returns the concatenation of the ranges `starts[i] .. starts[i] + lengths[i]`."""
    offsets = compute_offsets(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def have_same_item_type(arrays: Iterable[Array]) -> bool:
    """Returns whether all `arrays` have one dtype, and one shape after the first axis."""
    return len({(array.dtype, array.shape[1:]) for array in arrays}) == 1


class CompactForm(NamedTuple):
    """The arrays from which the client expands a column, and the attributes of its `Field`."""

    kind: PackedKind
    dtype: str
    shape: tuple[int, ...]
    pad_id: int
    arrays: tuple[Array, ...]


class CompositeColumn(ABC):
    """A numeric column that is not a single array. Subclasses are frozen dataclasses.

    The cache stores the dataclass fields in their order, so that order must not change.

    Attributes:
        cache_tag: The unique name of the class in cache entries. It must not change either.
        narrow_fields: The fields that may stay in the narrower integer dtype that the cache stored
            them in, if the next operator gives the same result for every integer dtype.
        has_variable_length: Whether rows can differ in length even if those of this block do not.
    """

    __slots__ = ()

    cache_tag: ClassVar[str]
    narrow_fields: ClassVar[tuple[str, ...]] = ()
    has_variable_length: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "cache_tag" in vars(cls):
            COLUMN_TYPES[cls.cache_tag] = cls

    @abstractmethod
    def __len__(self) -> int:
        """Returns the row count."""

    @abstractmethod
    def map_slots(self, function: Callable[[Any], Any]) -> Self:
        """Returns the column with `function` applied to each array or Ragged of per-row data."""

    @abstractmethod
    def to_dense(self) -> Array | None:
        """Returns an array of shape [rows, ...], or None if the rows differ in shape."""

    @abstractmethod
    def to_rows(self) -> list[Array]:
        """Returns one array per row. The arrays may be views of the column."""

    @classmethod
    def try_concatenate(cls, parts: Sequence[Self]) -> Self | None:
        """Returns the rows of all `parts` as one column, or None if they must become a list."""
        return None

    def copy(self) -> Self:
        """Returns a column whose rows can be modified in place without changing this one."""
        return deepcopy(self)

    def to_ragged(self) -> Ragged | None:
        """Returns the column as a Ragged if it stores row lengths, and otherwise None."""
        return None

    def to_compact_form(self) -> CompactForm | None:
        """Returns what the client expands, or None to send the column as dense or ragged values."""
        return None

    def derive_targets(self, tokens: Array) -> tuple[Self, Self] | None:
        """Returns `targets` and `targets_segmentation` for the `tokens` that this column segments.

        The result is None if they can only be computed from the dense array.
        """
        return None


# The subclasses of `CompositeColumn` by their `cache_tag`.
COLUMN_TYPES: dict[str, type[Any]] = {}


def has_variable_length(column: object) -> bool:
    """Returns whether the rows of `column` can differ in length, even if they are equal here."""
    return isinstance(column, CompositeColumn) and column.has_variable_length


def get_row_lengths(column: object) -> Indices | None:
    """Returns the length of each row if `column` stores row lengths, and otherwise None."""
    ragged = column.to_ragged() if isinstance(column, CompositeColumn) else None
    return None if ragged is None else ragged.lengths


def copy_column[T](column: T) -> T:
    """Returns a column whose rows can be modified in place without changing `column`."""
    return column.copy() if isinstance(column, CompositeColumn) else deepcopy(column)


def derive_targets(
    segmentation: object, tokens: Array
) -> tuple[CompositeColumn, CompositeColumn] | None:
    """Returns the next-token `targets` and `targets_segmentation` of `tokens`, unexpanded.

    The result is None if the caller must compute them from the dense `segmentation`.
    """
    if not isinstance(segmentation, CompositeColumn):
        return None
    return segmentation.derive_targets(tokens)


@dataclass(frozen=True, slots=True, eq=False)
class Ragged(CompositeColumn):
    """Rows of different lengths: row i is `values[offsets[i] : offsets[i + 1]]`.

    Attributes:
        offsets: One more entry than there are rows, from 0 to `len(values)`.
        values: The concatenated rows, of shape [total length, ...].
    """

    cache_tag = "ragged"
    narrow_fields = ("values",)
    has_variable_length = True

    offsets: Indices
    values: Array

    @classmethod
    def from_rows(cls, rows: Sequence[Array], dtype: DTypeLike | None = None) -> Self:
        """Returns a column of `rows`, cast to `dtype` if that is not None."""
        if not rows:
            return cls(compute_offsets([]), np.empty(0, dtype))
        values = np.concatenate(rows, dtype=dtype, casting="unsafe")
        return cls(compute_offsets(list(map(len, rows))), values)

    @classmethod
    def from_dense(cls, array: Array) -> Self:
        """Returns a column of the rows of `array`, whose shape is [rows, length, ...]."""
        row_count, length, *item_shape = array.shape
        values = array.reshape(row_count * length, *item_shape)
        return cls(np.arange(row_count + 1) * length, values)

    @classmethod
    def concatenate(cls, parts: Sequence[Ragged]) -> Self:
        """Returns a column of the rows of all `parts`, in their common dtype."""
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(compute_offsets(lengths), np.concatenate([part.values for part in parts]))

    @classmethod
    def try_concatenate(cls, parts: Sequence[Self]) -> Self | None:
        is_uniform = have_same_item_type(part.values for part in parts)
        return cls.concatenate(parts) if is_uniform else None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | Array) -> Self:
        """Returns a view of a slice of `rows`, or a copy of those that an array selects."""
        if not isinstance(rows, slice):
            return self.take(rows)
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : stop + 1]
        return type(self)(offsets - offsets[0], self.values[offsets[0] : offsets[-1]])

    @property
    def lengths(self) -> Indices:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        """The size of the offsets and the values."""
        return self.offsets.nbytes + self.values.nbytes

    def take(self, indices: Array, kernel: GatherKernel | None = None) -> Self:
        """Returns a copy of the rows at `indices`.

        Args:
            indices: Row indices, in any order and possibly repeated.
            kernel: Replaces the NumPy kernel if there are values to copy. The server passes
                Arrow's, which the client cannot import.
        """
        if kernel is None or not self.values.size or not len(indices):
            kernel = _gather_with_numpy
        return type(self)(*kernel(self, indices))

    def map_slots(self, function: Callable[[Any], Any]) -> Self:
        result: Self = function(self)
        return result

    def copy(self) -> Self:
        return type(self)(self.offsets, self.values.copy())

    def to_dense(self) -> Array | None:
        lengths = self.lengths
        if (lengths != lengths[0]).any():
            return None
        return self.values.reshape(len(self), lengths[0], *self.values.shape[1:])

    def to_ragged(self) -> Self:
        return self

    def to_rows(self) -> list[Array]:
        values = self.values
        return [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def to_padded(self, width: int, fill: Any, dtype: DTypeLike | None = None) -> Array:
        """Returns an array of shape [rows, `width`, ...] in which `fill` pads each row.

        No row may be longer than `width`. `dtype` defaults to that of the values.
        """
        shape = (len(self), width, *self.values.shape[1:])
        dense = np.full(shape, fill, self.values.dtype if dtype is None else dtype)
        if width <= _LONG_ROW_LENGTH:
            dense[np.arange(width) < self.lengths[:, None]] = self.values
            return dense
        for row, (start, stop) in enumerate(pairwise(self.offsets.tolist())):
            dense[row, : stop - start] = self.values[start:stop]
        return dense


# Returns the offsets and the values of the rows of a Ragged at the given indices.
type GatherKernel = Callable[[Ragged, Array], tuple[Indices, Array]]


def _gather_with_numpy(ragged: Ragged, indices: Array) -> tuple[Indices, Array]:
    starts, stops = ragged.offsets[:-1][indices], ragged.offsets[1:][indices]
    offsets, values = compute_offsets(stops - starts), ragged.values
    if offsets[-1] <= _LONG_ROW_LENGTH * len(indices):
        return offsets, values[expand_ranges(starts, stops - starts)]
    bounds = zip(starts.tolist(), stops.tolist(), strict=True)
    return offsets, np.concatenate([values[start:stop] for start, stop in bounds])


class Segments:
    """Expands the segment lengths of packed rows into arrays of shape [rows, width].

    The constructor precomputes what all rows need, so that expanding a batch costs little more
    than writing its arrays.

    Args:
        lengths: `lengths[row, s]` is the length of segment s + 1, or 0 after the row's last one.
        width: The length of a packed row, including its padding.
    """

    def __init__(self, lengths: Array, width: int) -> None:
        row_count, max_segments = lengths.shape
        # Each row's padding counts as one more run, with id 0.
        runs_per_row = max_segments + 1
        runs = np.empty((row_count, runs_per_row), np.int64)
        runs[:, :-1] = lengths
        runs[:, -1] = width - lengths.sum(axis=1)
        nonempty = runs.ravel().nonzero()[0]
        self._run_lengths = runs.ravel()[nonempty]
        self._run_ids = ((nonempty + 1) % runs_per_row).astype(np.int32)
        self._last_indices = self._run_lengths.cumsum() - 1
        starts = (self._last_indices + 1 - self._run_lengths) % width
        self._run_starts = np.where(self._run_ids, starts, width).astype(np.int32)
        self._first_runs = nonempty.searchsorted(np.arange(row_count + 1) * runs_per_row).tolist()
        self._padded_rows_before = compute_offsets(runs[:, -1] > 0).tolist()
        self._token_indices = np.arange(width, dtype=np.int32)

    def expand(
        self, rows: range, requests: Iterable[tuple[PackedKind, Array | None, int]]
    ) -> list[Array]:
        """Returns a new array of shape [len(rows), width] for each request.

        Args:
            rows: The consecutive rows to expand.
            requests: For each array, its kind, the tokens of `rows` and the pad id. Only the kind
                "targets" uses the last two.
        """
        shape = (len(rows), len(self._token_indices))
        runs = slice(self._first_runs[rows.start], self._first_runs[rows.stop])
        run_lengths = self._run_lengths[runs]
        last_indices = self._last_indices[runs] - rows.start * shape[1]
        segmentation: Array | None = None
        position: Array | None = None
        arrays: list[Array] = []
        array: Array
        for kind, tokens, pad_id in requests:
            if kind == "targets":
                assert tokens is not None
                array = np.empty(tokens.size, tokens.dtype)
                array[:-1], array[last_indices] = tokens.ravel()[1:], pad_id
            elif kind != "position":
                if segmentation is None:
                    array = self._run_ids[runs].repeat(run_lengths)
                else:
                    array = segmentation.copy()
                if kind == "segmentation":
                    segmentation = array
                else:
                    array[last_indices] = 0
            elif position is None:
                array = position = self._run_starts[runs].repeat(run_lengths).reshape(shape)
                np.subtract(self._token_indices, array, out=array)
                if self._padded_rows_before[rows.start] < self._padded_rows_before[rows.stop]:
                    np.maximum(array, 0, out=array)
            else:
                array = position.copy()
            arrays.append(array.reshape(shape))
        return arrays


@dataclass(frozen=True, slots=True, eq=False)
class Packed(CompositeColumn):
    """A column of packed rows that is expanded only when read, so that it need not be sent.

    Attributes:
        kind: Which array the column expands to.
        lengths: The segment lengths, as for `Segments`.
        width: The length of a packed row.
        pad_id: The target of each segment's last token.
        tokens: The packed tokens if `kind` is "targets", and otherwise None.
    """

    cache_tag = "packed"

    kind: PackedKind
    lengths: Array
    width: int
    pad_id: int
    tokens: Array | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def map_slots(self, function: Callable[[Any], Any]) -> Self:
        tokens = None if self.tokens is None else function(self.tokens)
        return type(self)(self.kind, function(self.lengths), self.width, self.pad_id, tokens)

    def copy(self) -> Self:
        return self  # Each read expands into new arrays.

    def to_dense(self) -> Array:
        requests = [(self.kind, self.tokens, self.pad_id)]
        return Segments(self.lengths, self.width).expand(range(len(self)), requests)[0]

    def to_rows(self) -> list[Array]:
        return list(self.to_dense())

    def to_compact_form(self) -> CompactForm:
        if self.tokens is None:
            return CompactForm(self.kind, "int32", (self.width,), self.pad_id, (self.lengths,))
        arrays = (self.lengths, self.tokens)
        return CompactForm(self.kind, self.tokens.dtype.name, (self.width,), self.pad_id, arrays)

    def derive_targets(self, tokens: Array) -> tuple[Self, Self]:
        targets = replace(self, kind="targets", tokens=tokens)
        return targets, replace(self, kind="targets_segmentation")
