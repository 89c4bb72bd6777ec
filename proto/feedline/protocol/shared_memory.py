"""Anonymous shared files, and the transport that an embedded worker uses to bypass its socket.

The transport divides a shared file into one buffer for each of the loader's fetch threads. A Fetch
request selects a buffer by `buffer_generation`: the generation modulo the buffer count is the
buffer's index, and it increases with every call. Generation 0 selects no buffer.

The worker writes packets consecutively, each after its size in eight bytes, with a size of 0 after
the last. The first packet that does not fit, and all later ones, follow on the response stream.
"""

import asyncio
import ctypes
import itertools
import mmap
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.transport import (
    FrameReader,
    GrpcStreamReader,
    GrpcStreamWriter,
    Packet,
    PacketWriter,
    Receiver,
    Sender,
    WriteMessage,
)

_BUFFER_COUNT, _BUFFER_BYTES = 2, 256 << 20
_MAX_DISK_FILE_BYTES = 64 << 20
_MFD_CLOEXEC = 1
# As long as the prefix of a serialized Frame, so that the codec reads both kinds of frame alike.
_SIZE_PREFIX = struct.Struct("<Q")


def create_shared_file(size: int = _BUFFER_COUNT * _BUFFER_BYTES) -> BinaryIO:
    """Creates an anonymous sparse file, which uses memory only for the pages that are written.

    Args:
        size: The requested size in bytes. Without `memfd_create` the file is on disk and has at
            most 64 MiB. If the size exceeds the process's file size limit, the file is empty.

    Returns:
        The open file, which the caller must close.
    """
    # Through the C library, because conda's builds of Python lack os.memfd_create.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create and (descriptor := memfd_create(b"feedline", _MFD_CLOEXEC)) >= 0:
        file = os.fdopen(descriptor, "r+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115  (The caller closes it.)
        size = min(size, _MAX_DISK_FILE_BYTES)
    with suppress(OSError):  # With an empty file, all data goes through sockets.
        file.truncate(size)
    return file


def map_shared_file(file: BinaryIO) -> memoryview:
    """Returns a writable mapping of all of `file`, which stays valid after the file is closed."""
    size = os.fstat(file.fileno()).st_size
    return memoryview(mmap.mmap(file.fileno(), size) if size else bytearray())


@dataclass(slots=True, eq=False)
class _SharedBuffer:
    memory: memoryview
    generation: int  # The highest that this process has issued or received for the buffer.


def _map_buffers(file: BinaryIO) -> list[_SharedBuffer]:
    memory = map_shared_file(file)
    if not (size := len(memory) // _BUFFER_COUNT):
        return []
    return [
        _SharedBuffer(memory[index * size : (index + 1) * size], generation=index)
        for index in range(_BUFFER_COUNT)
    ]


class SharedMemorySender(Sender):
    """Writes packets to the buffers of `file`, which the loader's receiver has mapped too."""

    def __init__(self, file: BinaryIO) -> None:
        self._buffers = _map_buffers(file)

    def open_writer(self, request: pb.FetchRequest, write_message: WriteMessage) -> PacketWriter:
        stream_writer, generation = GrpcStreamWriter(write_message), request.buffer_generation
        if not self._buffers:
            return stream_writer
        buffer = self._buffers[generation % _BUFFER_COUNT]
        if generation <= buffer.generation:  # It is 0, or a later call has arrived first.
            return stream_writer
        buffer.generation = generation
        return _SharedBufferWriter(buffer, stream_writer)


class _SharedBufferWriter(PacketWriter):
    def __init__(self, buffer: _SharedBuffer, overflow_writer: PacketWriter) -> None:
        self._buffer, self._generation = buffer, buffer.generation
        self._overflow_writer = overflow_writer
        self._free_memory = buffer.memory
        _SIZE_PREFIX.pack_into(self._free_memory, 0, 0)

    async def write_packet(self, packet: Packet) -> None:
        free_memory, size = self._free_memory, sum(map(len, packet))
        # A call that the loader has cancelled may still be running when the next one starts.
        is_superseded = self._buffer.generation != self._generation
        if is_superseded or size + 2 * _SIZE_PREFIX.size > len(free_memory):
            # A later, smaller packet must not use the buffer, or it would be read before this one.
            self._free_memory = free_memory[:0]
            await self._overflow_writer.write_packet(packet)
            return
        for part in (_SIZE_PREFIX.pack(size), *packet):
            free_memory[: len(part)], free_memory = part, free_memory[len(part) :]
        _SIZE_PREFIX.pack_into(free_memory, 0, 0)
        self._free_memory = free_memory
        await asyncio.sleep(0)  # Lets the scheduler dispatch blocks to idle compute processes.


class SharedMemoryReceiver(Receiver):
    """Reads packets from the buffers of `file`, for a loader whose only worker has mapped it too.

    While all buffers are in use, further readers use the response stream alone.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._buffers = _map_buffers(file)
        self._free_buffers = list(self._buffers)  # Needs no lock: pop and append are atomic.

    def close(self) -> None:
        """Releases the mapping. Its memory is freed once no frame refers to it."""
        for buffer in self._buffers:
            buffer.memory = memoryview(bytes(_SIZE_PREFIX.size))

    @contextmanager
    def open_reader(self) -> Iterator[FrameReader]:
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = None
        if buffer is None:
            yield GrpcStreamReader()
            return
        try:
            yield _SharedBufferReader(buffer)
        finally:
            self._free_buffers.append(buffer)


class _SharedBufferReader(FrameReader):
    def __init__(self, buffer: _SharedBuffer) -> None:
        self._buffer = buffer

    def prepare_request(self, request: pb.FetchRequest, *, is_last_call: bool) -> None:
        # Ragged rows stay in the buffer until the fetch ends, so a call for other rows must not
        # follow one that has used it.
        if is_last_call:
            self._buffer.generation += _BUFFER_COUNT
            request.buffer_generation = self._buffer.generation

    def read_frames(
        self, request: pb.FetchRequest, messages: Iterator[bytes]
    ) -> Iterator[bytes | memoryview]:
        # The buffer is complete once the first message, or the end of the stream, has arrived.
        first_messages = list(itertools.islice(messages, 1))
        if request.buffer_generation:
            unread = self._buffer.memory.toreadonly()
            while size := _SIZE_PREFIX.unpack_from(unread)[0]:
                yield unread[: _SIZE_PREFIX.size + size]
                unread = unread[_SIZE_PREFIX.size + size :]
        yield from itertools.chain(first_messages, messages)
