"""Every transport delivers a reply's packets in order, and calls do not corrupt each other."""

import asyncio
from contextlib import ExitStack

import numpy as np
import pytest

from feedline.protocol import codec
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.shared_memory import (
    SharedMemoryReceiver,
    SharedMemorySender,
    create_shared_file,
)
from feedline.protocol.transport import GrpcStreamReceiver, GrpcStreamSender

BUFFER_BYTES = 512


def make_shared_memory_transport(file_bytes=2 * BUFFER_BYTES):
    with create_shared_file(file_bytes) as file:
        return SharedMemorySender(file), SharedMemoryReceiver(file)


def make_request(reader, is_last_call=True):
    request = pb.FetchRequest()
    reader.prepare_request(request, is_last_call=is_last_call)
    return request


class FetchCall:
    """The worker's side of one call, with a list for its response stream."""

    def __init__(self, sender, request):
        self.request, self.messages = request, []
        self._writer = sender.open_writer(request, self._write_message)

    async def _write_message(self, message):
        self.messages.append(message)

    def send_payloads(self, *payloads):
        for payload in payloads:
            row_slice = codec.RowSlice(0, 0, len(payload), [np.frombuffer(payload, np.uint8)])
            asyncio.run(self._writer.write_packet(codec.write_packet([row_slice])))
        return self


def read_arrays(reader, call):
    frames = reader.read_frames(call.request, iter(call.messages))
    return [row_slice.slots[0] for row_slice in codec.read_row_slices(frames)]


def read_payloads(reader, call):
    return [array.tobytes() for array in read_arrays(reader, call)]


@pytest.mark.parametrize(
    ("make_transport", "expected_message_count"),
    [
        pytest.param(lambda: (GrpcStreamSender(), GrpcStreamReceiver()), 3, id="gRPC stream"),
        pytest.param(lambda: make_shared_memory_transport(4096), 0, id="shared memory"),
        pytest.param(make_shared_memory_transport, 2, id="second packet overflows"),
        pytest.param(lambda: make_shared_memory_transport(0), 3, id="empty shared file"),
    ],
)
def test_packets_arrive_in_order(make_transport, expected_message_count):
    sender, receiver = make_transport()
    payloads = [b"a" * 256, b"b" * 256, b"c"]
    with receiver.open_reader() as reader:
        call = FetchCall(sender, make_request(reader)).send_payloads(*payloads)
        assert read_payloads(reader, call) == payloads
    assert len(call.messages) == expected_message_count


def test_cancelled_call_cannot_overwrite_the_rows_of_its_retry():
    sender, receiver = make_shared_memory_transport()
    with receiver.open_reader() as reader:
        running_request, late_request, retry_request = (make_request(reader) for _ in range(3))
        running_call = FetchCall(sender, running_request)
        retry_call = FetchCall(sender, retry_request).send_payloads(b"new rows")
        running_call.send_payloads(b"old rows")
        FetchCall(sender, late_request).send_payloads(b"old rows")
        assert not retry_call.messages
        assert read_payloads(reader, retry_call) == [b"new rows"]


def test_frames_stay_valid_during_a_later_call_for_other_rows():
    sender, receiver = make_shared_memory_transport()
    with receiver.open_reader() as reader:
        first_call = FetchCall(sender, make_request(reader, is_last_call=False))
        (first_array,) = read_arrays(reader, first_call.send_payloads(b"first"))
        last_call = FetchCall(sender, make_request(reader)).send_payloads(b"other")
        assert read_payloads(reader, last_call) == [b"other"]
        assert first_array.tobytes() == b"first"


def test_concurrent_readers_use_separate_buffers_and_then_the_stream():
    sender, receiver = make_shared_memory_transport()
    for payloads in ([b"a", b"b", b"c"], [b"d", b"e", b"f"]):  # The second pass reuses the buffers.
        with ExitStack() as stack:
            readers = [stack.enter_context(receiver.open_reader()) for _ in payloads]
            calls = [
                FetchCall(sender, make_request(reader)).send_payloads(payload)
                for reader, payload in zip(readers, payloads, strict=True)
            ]
            assert [len(call.messages) for call in calls] == [0, 0, 1]
            for reader, call, payload in zip(readers, calls, payloads, strict=True):
                assert read_payloads(reader, call) == [payload]
