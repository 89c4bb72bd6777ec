"""The sizes past which input is refused, rather than left to exhaust a worker's memory or disk."""

from feedline.protocol.errors import PipelineError
from feedline.storage.files import File

MAX_RECORD_BYTES = 256 << 20
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"

# A compressed file may decode to a base size, plus _RATIO times its own size. A format that
# knows its values gets more: it stores a column of one value, such as a mask, in next to nothing.
STREAM_BYTES, TYPED_BYTES, _RATIO = 64 << 20, 1 << 30, 100


def get_decoded_limit(file: File, free: int = TYPED_BYTES) -> int:
    """Returns the limit on the decoded size of `file`: `free` plus a multiple of its size."""
    return free + _RATIO * file.size


def check_decoded(file: File, size: int, part: str = "it", free: int = TYPED_BYTES) -> None:
    """Raises PipelineError if `size`, the decoded bytes so far of `part` of `file`, is too large.

    `free` is as for `get_decoded_limit`.
    """
    if size > get_decoded_limit(file, free):
        raise PipelineError(
            f"{file}: {part} decompresses to more than the limit of {free >> 20} MiB plus {_RATIO} "
            "times the file's size. If that is right, store it in smaller files, or uncompressed."
        )


def check_record(file: File, size: int) -> None:
    """Raises PipelineError if a record of `size` bytes in `file` exceeds MAX_RECORD_BYTES."""
    if size > MAX_RECORD_BYTES:
        raise PipelineError(
            f"{file} has a record of {size} bytes or more, and the limit is "
            f"{MAX_RECORD_BYTES >> 20} MiB. Split it, or leave it out of the file."
        )
