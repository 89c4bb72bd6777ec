"""How the packets of a Fetch reply get from a worker to a loader.

A transport has a `Sender` in the worker's front process and a `Receiver` in the loader. The Fetch
RPC carries the request and the final status with every transport. This module defines the
interface and the default implementation, which sends packets on the RPC's response stream.
`feedline.protocol.shared_memory` has the implementation for embedded workers.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from feedline.protocol import codec
from feedline.protocol import feedline_pb2 as pb

# The parts of one packet, as `codec.write_packet` returns them.
Packet = Sequence[bytes | memoryview]
# Writes one serialized Frame message to the response stream of a Fetch call.
WriteMessage = Callable[[bytes], Awaitable[None]]


class PacketWriter(ABC):
    """Delivers the packets of one Fetch call, in order."""

    @abstractmethod
    async def write_packet(self, packet: Packet) -> None:
        """Delivers `packet`, whose memory may be released once this returns."""


class Sender(ABC):
    """The worker's side of a transport. Only the front process's event loop may use it."""

    @abstractmethod
    def open_writer(self, request: pb.FetchRequest, write_message: WriteMessage) -> PacketWriter:
        """Returns the writer for the reply to `request`, whose stream `write_message` writes."""


class FrameReader(ABC):
    """Reads the replies to the calls of one fetch, including retries. It belongs to one thread."""

    @abstractmethod
    def prepare_request(self, request: pb.FetchRequest, *, is_last_call: bool) -> None:
        """Sets the transport's fields of a request that is about to be sent.

        Args:
            request: The request, which is modified in place.
            is_last_call: Whether later calls can only be retries of this one. A reader may
                overwrite the frames of such a call with those of its retry.
        """

    @abstractmethod
    def read_frames(
        self, request: pb.FetchRequest, messages: Iterator[bytes]
    ) -> Iterator[bytes | memoryview]:
        """Iterates over the frames of one reply.

        Args:
            request: The request, after `prepare_request`.
            messages: The serialized Frame messages of the call's response stream.

        Returns:
            The input for `codec.read_row_slices`. Frames are valid until the reader is closed.

        Raises:
            grpc.RpcError: During iteration, if `messages` raises it.
        """


class Receiver(ABC):
    """The loader's side of a transport. Its fetch threads may use it concurrently."""

    @abstractmethod
    def open_reader(self) -> AbstractContextManager[FrameReader]:
        """Returns a context manager for the reader of one fetch. Copy its rows before the exit."""


class GrpcStreamWriter(PacketWriter):
    """Sends each packet as one or more Frame messages, through `write_message`."""

    def __init__(self, write_message: WriteMessage) -> None:
        self._write_message = write_message

    async def write_packet(self, packet: Packet) -> None:
        for frame in codec.write_frames(packet):
            await self._write_message(frame)


class GrpcStreamSender(Sender):
    """Sends every packet on the response stream."""

    def open_writer(self, request: pb.FetchRequest, write_message: WriteMessage) -> PacketWriter:
        return GrpcStreamWriter(write_message)


class GrpcStreamReader(FrameReader):
    """Passes on the messages of the response stream."""

    def prepare_request(self, request: pb.FetchRequest, *, is_last_call: bool) -> None:
        """Leaves `request` unchanged, because the response stream is the default."""

    def read_frames(
        self, request: pb.FetchRequest, messages: Iterator[bytes]
    ) -> Iterator[bytes | memoryview]:
        return messages


class GrpcStreamReceiver(Receiver):
    """Receives every packet from the response stream."""

    def open_reader(self) -> AbstractContextManager[FrameReader]:
        return nullcontext(GrpcStreamReader())
