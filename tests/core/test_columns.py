"""The column interface, and the slot and framing functions that hide the column types."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from feedline.core import table
from feedline.execution import cache_format, encoding
from feedline.protocol import columns, slots
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import CompositeColumn, Ragged
from feedline.protocol.framing import ArrayReader, frame_arrays
from harness import to_python


@dataclass(frozen=True, eq=False)
class RangeColumn(CompositeColumn):
    """A minimal column type, whose row i is `range(lengths[i])`."""

    cache_tag = "test_range"

    lengths: np.ndarray

    def __len__(self):
        return len(self.lengths)

    def map_slots(self, function):
        return replace(self, lengths=function(self.lengths))

    def to_dense(self):
        return np.stack(self.to_rows()) if len(set(self.lengths)) == 1 else None

    def to_rows(self):
        return [np.arange(length) for length in self.lengths]


@pytest.mark.parametrize(("lengths", "kind"), [([2, 0, 3], "ragged"), ([2, 2, 2], "dense")])
def test_new_column_type_supports_tables_the_cache_and_the_wire(lengths, kind):
    column, expected = RangeColumn(np.array(lengths)), [list(range(length)) for length in lengths]
    assert to_python(table.take_rows(column, np.array([2, 0])).to_rows()) == expected[::-2]
    assert to_python(table.concat_columns([column, column], [3, 3])) == expected * 2
    assert to_python(table.as_ragged(column, "ids").to_rows()) == expected

    restored = cache_format.loads(np.frombuffer(b"".join(cache_format.dumps(column)), np.uint8))
    assert type(restored) is RangeColumn and restored.lengths.tolist() == lengths

    rows = table.Table.from_records({"ids": column}, 3)
    schema = encoding.infer_schema(rows)
    (slot,) = encoding.encode_table(rows, schema, pb.Manifest())
    assert schema[0].slot_kinds == (kind,)
    assert to_python(table.to_rows(slot, 3)) == expected


@pytest.mark.parametrize("max_length", [1, 5, 1000])
@pytest.mark.parametrize("index_count", [0, 30])
def test_numpy_and_arrow_kernels_gather_the_same_rows(max_length, index_count):
    rng = np.random.default_rng(0)
    rows = [rng.random((length, 2), np.float32) for length in rng.integers(max_length, size=20)]
    ragged, indices = Ragged.from_rows(rows), rng.integers(20, size=index_count)
    for gathered in (ragged[indices], table.take_slot(ragged, indices)):
        assert to_python(gathered.to_rows()) == [rows[index].tolist() for index in indices]
        assert gathered.values.dtype == np.float32


def test_copy_column_does_not_share_values():
    for column in (np.zeros((1, 2)), Ragged.from_dense(np.zeros((1, 2)))):
        slots.get_values(columns.copy_column(column))[:] = 1
        assert not slots.get_values(column).any()


def test_row_bytes_add_up_to_the_size_on_the_wire():
    block = [np.zeros((3, 5), np.int16), Ragged(np.array([0, 2, 2, 7]), np.zeros((7, 3), np.int32))]
    variable_bytes = slots.compute_variable_row_bytes(block, np.arange(3))
    row_bytes = sum(map(slots.get_fixed_row_bytes, block)) + variable_bytes
    assert row_bytes.tolist() == [42, 18, 78]
    assert row_bytes.sum() == sum(
        array.nbytes for slot in block for array in slots.split_wire_slot(slot)
    )
    assert slots.compute_variable_row_bytes(block[:1], np.arange(3)) is None


@pytest.mark.parametrize("alignment", [8, 64])
def test_framed_arrays_are_aligned_and_read_back(alignment):
    arrays = [np.arange(3, dtype=np.uint8), np.empty((0, 2)), np.arange(6).reshape(2, 3).T]
    parts = frame_arrays(arrays, alignment, b"header")
    buffer = np.frombuffer(b"".join(parts), np.uint8)
    reader = ArrayReader(buffer, alignment, len(b"header"))
    for array in arrays:
        view = reader.read_array(array.dtype, array.shape)
        np.testing.assert_array_equal(view, array, strict=True)
        assert not view.size or (view.ctypes.data - buffer.ctypes.data) % alignment == 0
    with pytest.raises(ValueError, match="buffer"):
        reader.read_array(np.dtype(np.int64), (1,))
