"""The scalar, vectorized and packed entry points of the varint decoder agree with protobuf."""

import numpy as np
import pytest
from google.protobuf.wrappers_pb2 import UInt64Value

from feedline.sources.encodings import varint

VALUES = [value for bits in range(1, 64) for value in (2 ** (bits - 1), 2**bits - 1)]
ENCODED = [UInt64Value(value=value).SerializeToString()[1:] for value in VALUES]


def test_values_of_every_width_are_decoded():
    data, offsets = b"".join(ENCODED), np.cumsum([0, *map(len, ENCODED)])
    starts, stops, array = offsets[:-1], offsets[1:], np.frombuffer(data, np.uint8)
    expected = list(zip(VALUES, stops, strict=True))
    assert [varint.read_varint(data, start) for start in starts] == expected
    assert list(zip(*varint.decode_at_offsets(array, starts, 9), strict=True)) == expected
    _, values, is_valid = varint.decode_ranges(array, starts[:1], stops[-1:])
    assert is_valid and values.tolist() == VALUES


@pytest.mark.parametrize("data", [b"", b"\x80", b"\xff" * 9 + b"\x01"])
def test_truncated_or_oversized_varint_is_rejected(data):
    with pytest.raises(ValueError, match="at byte 0"):
        varint.read_varint(data, 0)
