"""Identifies the format of a file that the reader of another binary format has failed on."""

from feedline.protocol.errors import PipelineError
from feedline.storage import compression
from feedline.storage.files import File
from feedline.storage.signatures import SIGNATURE_BYTES, FileFormat, identify_format

# A text file can start with these too, so they are checked only after a binary reader has failed.
_UNSUPPORTED_VARIANTS = {
    b"PARE": FileFormat("an encrypted Parquet file", "Decrypt it first"),
    b"FEA1": FileFormat("a Feather file of version 1", "Write it again as version 2"),
}


def describe_other_format(head: bytes, format_name: str) -> str | None:
    """Returns what a file is and how to read it, if its `head` shows it is not `format_name`."""
    file_format = _UNSUPPORTED_VARIANTS.get(head[:4])
    if file_format is None:
        file_format = identify_format(head)
        if file_format is None or format_name in file_format.description:
            return None
    return f"{file_format.description}. {file_format.advice}"


def reject_other_format(file: File, format_name: str) -> None:
    """Raises PipelineError if `file` is compressed, or has a format other than `format_name`."""
    with file.open() as stream:
        head = stream.read(SIGNATURE_BYTES)
    if codec := compression.detect_codec(head):
        raise PipelineError(
            f"{file} is compressed with {codec.name}, and {format_name} needs random access. "
            "Decompress it first."
        ) from None
    if description := describe_other_format(head, format_name):
        raise PipelineError(f"{file} is {description}.") from None
