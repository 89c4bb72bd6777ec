"""Corrupt requests and replies are rejected with a defined error, and crash neither side."""

import json
import random
from contextlib import suppress

import grpc
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.client import Loader, WorkerError
from feedline.protocol import codec
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Ragged, compute_offsets
from feedline.protocol.grpc_options import SERVICE
from harness import list_ids, start_faulty_worker, take

DTYPES = ["bool", "uint8", "int16", "int64", "float32", "complex64", ml_dtypes.bfloat16]
deterministic_settings = settings(deadline=None, derandomize=True, database=None, max_examples=40)


def make_random_array(rng, row_count):
    dtype, shape = np.dtype(rng.choice(DTYPES)), [rng.randrange(4) for _ in range(rng.randrange(3))]
    value_count = 2 * row_count * int(np.prod(shape))
    data = rng.randbytes(value_count * dtype.itemsize)
    array = np.frombuffer(data, dtype).reshape(2 * row_count, *shape)
    return array[::2] if rng.random() < 0.5 else array[:row_count]


def make_random_slot(rng, row_count):
    if rng.random() < 0.5:
        return make_random_array(rng, row_count)
    offsets = compute_offsets([rng.randrange(4) for _ in range(row_count)])
    return Ragged(offsets, make_random_array(rng, int(offsets[-1])))


def encode_frames(row_slices):
    return codec.write_frames(codec.write_packet(row_slices))


def make_random_row_slices(rng):
    return [
        codec.RowSlice(
            index, 0, row_count, [make_random_slot(rng, row_count) for _ in range(rng.randrange(4))]
        )
        for index, row_count in enumerate(rng.choices(range(5), k=rng.randrange(4)))
    ]


def corrupt_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        offset, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 2, 8])
        replacement = rng.choice(
            [rng.randbytes(size), b"\xff" * size, bytes([rng.randrange(12)]) * size]
        )
        data[offset : offset + rng.choice([size, size, size, 0, len(data)])] = replacement
    return bytes(data)


def to_comparable(value):
    if isinstance(value, Ragged):
        return value.offsets.tolist(), to_comparable(value.values)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return list(map(to_comparable, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("max_frame_bytes", [codec.MAX_FRAME_BYTES, 24])
def test_row_slices_round_trip(max_frame_bytes, monkeypatch):
    monkeypatch.setattr(codec, "MAX_FRAME_BYTES", max_frame_bytes)
    rng = random.Random(0)
    for _ in range(300):
        first, second = make_random_row_slices(rng), make_random_row_slices(rng)
        frames = [*encode_frames(first), *encode_frames(second)]
        assert to_comparable(list(codec.read_row_slices(frames))) == to_comparable(first + second)


def test_corrupt_reply_is_rejected_or_decodes_to_numeric_arrays():
    rng, rejected_count = random.Random(0), 0
    for _ in range(1000):
        (frame,) = encode_frames(make_random_row_slices(rng))
        for _ in range(10):
            try:
                row_slices = list(codec.read_row_slices([corrupt_bytes(rng, frame)]))
            except WorkerError:
                rejected_count += 1
                continue
            for row_slice in row_slices:
                for slot in row_slice.slots:
                    assert len(slot) == row_slice.row_count
                    assert not getattr(slot, "values", slot).dtype.hasobject
    assert 1000 < rejected_count < 10_000


@pytest.mark.parametrize("name", ["object", "O", "V8", "U4", "i4,O", "(2,)i4", "i4,(", ">i4", ""])
def test_reply_with_a_non_numeric_dtype_is_rejected(name, monkeypatch):
    monkeypatch.setattr(codec, "_get_dtype_name", lambda _: name)
    frames = list(encode_frames([codec.RowSlice(0, 0, 1, [np.zeros((1, 1), np.int64)])]))
    with pytest.raises(WorkerError, match="malformed"):
        list(codec.read_row_slices(frames))


def decode_objects(data):
    return codec.read_objects(Ragged(compute_offsets([len(data)]), np.frombuffer(data, np.uint8)))


leaves = st.none() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary()
objects = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@deterministic_settings
@given(objects, st.integers(0, 2**32))
def test_objects_round_trip_and_corrupt_ones_raise_only_worker_error(value, seed):
    assert decode_objects(codec.write_object(value)) == [value]
    data, rng = codec.write_object([np.ones((2, 1), np.int16), value]), random.Random(seed)
    for _ in range(30):
        with suppress(WorkerError):
            decode_objects(corrupt_bytes(rng, data))


def test_deeply_nested_object_is_rejected():
    with pytest.raises(WorkerError, match="malformed"):
        decode_objects(b"\x91" * 100_000)


def test_worker_keeps_serving_after_corrupt_requests(tmp_path):
    rng, status, codes = random.Random(0), grpc.StatusCode, set()
    with (
        open(tmp_path / "log", "w") as log,
        start_faulty_worker(stderr=log) as worker,
        Loader("counting", workers=worker.address, batch_size=10) as loader,
        grpc.insecure_channel(worker.address) as channel,
    ):
        job = pb.Job(pipeline="counting", args=json.dumps({}), version=loader.version)
        prepare = pb.PrepareRequest(job=job, required=[{"index": 1}], prefetch=[{"epoch": 1}])
        reply = channel.unary_unary(f"/{SERVICE}/Prepare")(prepare.SerializeToString())
        digest = pb.PrepareReply.FromString(reply).manifests[-1].digest
        entry = {
            "block": {"index": 1},
            "digest": digest,
            "rows": np.arange(9, dtype="<u4").tobytes(),
        }
        requests = {
            "Open": pb.OpenRequest(job=job),
            "Prepare": prepare,
            "Fetch": pb.FetchRequest(job=job, blocks=[entry]),
            "Close": job,
        }
        for method in rng.choices(list(requests), [1, 3, 5, 1], k=400):
            call = channel.unary_stream(f"/{SERVICE}/{method}")
            replies = call(corrupt_bytes(rng, requests[method].SerializeToString()), timeout=60)
            with suppress(grpc.RpcError):
                list(replies)
            codes.add(replies.code())
        assert list_ids(take(loader, 50)) == list(range(500))
    assert codes == {
        status.OK,
        status.INVALID_ARGUMENT,
        status.FAILED_PRECONDITION,
        status.DATA_LOSS,
    }
    assert "Traceback" not in (tmp_path / "log").read_text()
