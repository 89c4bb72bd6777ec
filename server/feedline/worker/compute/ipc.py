"""Messages between a worker's front process and its own compute processes.

They are pickled, which is safe here and nowhere else: the socket pair has no address, and both
ends run the worker's code. A reply's large arrays go through the arena while it has capacity.
"""

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

_LENGTH_PREFIX = struct.Struct("<Q")
_MIN_OUT_OF_BAND_BYTES = 64 << 10

# Maps a size to a buffer in shared memory, or to None if the data must go through the socket.
Allocator = Callable[[int], memoryview | None]


class IpcChannel:
    """One end of a channel over the connected socket `connection`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send_message(self, message: Any, allocate: Allocator = lambda _: None) -> None:
        """Sends `message`, writing its large arrays to the buffers that `allocate` returns."""
        large_buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _MIN_OUT_OF_BAND_BYTES:
                return True
            large_buffers.append(buffer.raw())
            return False

        body = pickle.dumps(message, protocol=5, buffer_callback=is_in_band)
        socket_buffers = []
        for buffer in large_buffers:
            if (destination := allocate(len(buffer))) is None:
                socket_buffers.append(buffer)
            else:
                destination[:] = buffer
        header = pickle.dumps((body, list(map(len, large_buffers))))
        self.socket.sendall(_LENGTH_PREFIX.pack(len(header)) + header)
        for buffer in socket_buffers:
            self.socket.sendall(buffer)

    def receive_message(self, allocate: Allocator = lambda _: None) -> Any:
        """Returns the next message. `allocate` must return the same buffers as the sender's did.

        Raises:
            EOFError: If the other process has closed its end.
        """
        (header_size,) = _LENGTH_PREFIX.unpack(self._read_bytes(_LENGTH_PREFIX.size))
        body, sizes = pickle.loads(self._read_bytes(header_size))
        buffers = [allocate(size) or self._read_bytes(size) for size in sizes]
        return pickle.loads(body, buffers=buffers)

    def _read_bytes(self, size: int) -> memoryview:
        buffer = remaining = np.empty(size, np.uint8).data
        while len(remaining):
            if not (byte_count := self.socket.recv_into(remaining, 0, socket.MSG_WAITALL)):
                raise EOFError
            remaining = remaining[byte_count:]
        return buffer
