"""Compressed files: planned from their names and sizes, and decoded once from their start."""

import bz2
import io
import lzma
import re
from collections.abc import Callable, Iterator
from compression import zstd
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
from isal import igzip, isal_zlib

from feedline.protocol.errors import PipelineError
from feedline.storage import limits
from feedline.storage.files import File, is_io_error

# Text shrinks about this much. Splits are planned with it, as the true size takes a full read.
RATIO = 3
_CHUNK_BYTES = 1 << 20
# `zstd --long=31` writes the largest window, 2 GiB. Only decoded bytes occupy it, and
# `decompress_chunks` limits those.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_SUFFIXES = (".gz", ".gzip", ".tgz", ".zst", ".zstd", ".bz2", ".xz")


class Codec(NamedTuple):
    """A compression format, with the function that opens a stream of it."""

    name: str
    magic: bytes  # A regular expression.
    open: Callable[[BinaryIO], Any]


def _open_zstd(stream: BinaryIO) -> Any:
    return zstd.open(stream, options=_ZSTD_OPTIONS)


def _open_zlib(stream: BinaryIO) -> Any:
    return pa.CompressedInputStream(pa.PythonFile(_NonClosingStream(stream), "r"), "gzip")


class _MultiStreamReader(io.RawIOBase):
    """Decodes concatenated bzip2 or xz streams, as pbzip2 and cat write them.

    `bz2.open` and `lzma.open` take a later stream that starts with damage or padding for the end
    of the file, and so lose its records without an error.
    """

    def __init__(self, stream: BinaryIO, create_decompressor: Callable[[], Any]) -> None:
        self._stream, self._create_decompressor = stream, create_decompressor
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._stream.read(io.DEFAULT_BUFFER_SIZE)):
                        return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input:
                if not (data := self._stream.read(io.DEFAULT_BUFFER_SIZE)):
                    raise EOFError("it ends before the end-of-stream marker")
            if decoded := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(decoded)] = decoded
                return len(decoded)


def _open_bzip2(stream: BinaryIO) -> Any:
    return io.BufferedReader(_MultiStreamReader(stream, bz2.BZ2Decompressor))


def _open_xz(stream: BinaryIO) -> Any:
    return io.BufferedReader(_MultiStreamReader(stream, lzma.LZMADecompressor))


class _NonClosingStream:
    """A stream that Arrow cannot close."""

    closed = False

    def __init__(self, stream: BinaryIO) -> None:
        self.read = stream.read

    def close(self) -> None:
        pass


_CODECS = (
    Codec("gzip", rb"\x1f\x8b\x08", igzip.open),
    # pzstd starts with a frame that is to be skipped.
    Codec("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
    Codec("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P)", _open_bzip2),
    Codec("xz", rb"\xfd7zXZ\x00", _open_xz),
)
# TensorFlow's other codec. Text may start with the same bytes, so only TFRecord looks for it.
ZLIB = Codec("zlib", rb"\x78[\x01\x5e\x9c\xda]", _open_zlib)


def is_expected(file: File) -> bool:
    """Returns whether the name of `file` says that it is compressed. Planning opens no file."""
    return file.name.lower().endswith(_SUFFIXES)


def detect_codec(head: bytes, *extra_codecs: Codec) -> Codec | None:
    """Returns the codec of a file that starts with `head`, also trying `extra_codecs`."""
    return next((codec for codec in (*_CODECS, *extra_codecs) if re.match(codec.magic, head)), None)


def decompress_chunks(file: File, stream: BinaryIO, codec: Codec) -> Iterator[bytes]:
    """Yields the contents of `file`, read from the start of `stream` and decoded by `codec`.

    Raises:
        PipelineError: The file is corrupt, has changed, or exceeds the limit on its decoded size.
    """
    size = 0
    stream.seek(0)
    # The low two bits of a zstd frame's descriptor give the size of its dictionary id.
    if (head := stream.read(5))[:-1] == b"\x28\xb5\x2f\xfd" and head[-1] & 3:
        raise PipelineError(
            f"{file} is compressed with a zstd dictionary, which is not supported. Decompress it "
            "with zstd -D DICTIONARY, and compress it again without one."
        )
    stream.seek(0)
    try:
        with codec.open(stream) as decoded:
            while chunk := decoded.read(_CHUNK_BYTES):
                size += len(chunk)
                limits.check_decoded(file, size, free=limits.STREAM_BYTES)
                yield chunk
    except (EOFError, OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError) as error:  # type: ignore[misc]
        if is_io_error(error):
            raise
        raise PipelineError(
            f"{file} is a damaged or incomplete {codec.name} file: {error}. Copy it again."
        ) from None
    file.check()  # Before the caller keeps a copy.
