"""Decides which files hold flat token ids, and finds their type and offset.

Any bytes are valid as raw ids, so a file of another format must be recognized by name or content.
"""

import io
import logging
import math
import os
import re
from typing import Any, NamedTuple

import numpy as np

from feedline.protocol.errors import PipelineError
from feedline.storage import compression
from feedline.storage.file_views import FileView
from feedline.storage.files import File

# A header that claims more is corrupt, and its byte offsets would overflow int64.
MAX_FILE_BYTES = 1 << 62
# nanoGPT's successors, such as llm.c, put 256 int32 before the tokens. The first is one of these.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024
_NPY_HEAD_BYTES = 16 << 10  # NumPy rejects a longer header.
_HEAD_BYTES = 512
# What tokenization scripts write beside their shards, such as nanoGPT's meta.pkl.
_SIDECAR_NAME = re.compile(
    r"\.(idx|index|metadata|loss|json|jsonl|ya?ml|toml|csv|tsv|txt|md|log|pkl|pickle|model|py)"
    r"(\.gz)?$",
    re.IGNORECASE,
)
_INDEX_ARRAY_NAME = re.compile(r"(^|[/._-])(idx|index|indices|offsets|lengths|lens)\.(npy|bin)$")
_CONVERSION_HINT = "Save its ids as .npy or as a raw array"
# Unlike the signatures that explain a failed read, these decide whether a file is read. Each is
# long enough that real ids do not start with it.
_CONTAINERS = (
    (rb"MMIDIDX\0\0|TNTIDX\0\0", "a Megatron index", "Use read_megatron"),
    (rb"PK\x03\x04[\x00-\x3f]\0", "a zip archive, such as an .npz or .pt file", _CONVERSION_HINT),
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERSION_HINT),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file", _CONVERSION_HINT),
    (rb"LITPKDS", "a packed LitGPT file", _CONVERSION_HINT),
    (
        rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\x0a\x6c\xfc\x9c",
        "a Python pickle",
        _CONVERSION_HINT,
    ),
    (rb"PAR1\x15", "a Parquet file", "Use read_parquet"),
    (rb"ARROW1\0\0|\xff{4}...\0\x10\0{5}\x0a\0", "an Arrow file", "Use read_arrow"),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord file", "Use read_array_record"),
    (rb".{257}ustar(\x0000|  \0)", "a tar archive", "Extract the files in it first"),
    (
        rb"\x1f\x8b\x08[\0\x08].{4}[\0\x02\x04][\0\x03\x13\xff]|\x28\xb5\x2f\xfd|\xfd7zXZ\0"
        rb"|BZh[1-9]1AY&SY|\x04\x22\x4d\x18[\x40-\x7f]",
        "compressed",
        "Decompress it",
    ),
)
_TEXT = re.compile(rb"(?=.*\n|\{)[\t\n\r -~]{16,}", re.DOTALL)

log = logging.getLogger(__name__)


class TokenLayout(NamedTuple):
    """The type, byte offset and number of the ids in a flat file."""

    dtype: np.dtype[Any]
    offset: int
    token_count: int  # As the header counts them, if there is one. A truncated file has fewer.


def select_token_files(
    data_files: list[File], patterns: tuple[str, ...], dtype: str | None
) -> list[File]:
    """Excludes the metadata files that a directory or a glob matched.

    Args:
        data_files: The files that `patterns` match.
        patterns: The `paths` argument of read_tokens.
        dtype: The `dtype` argument of read_tokens.

    Returns:
        The files to read as token ids.

    Raises:
        PipelineError: A file could be either ids or metadata, or only metadata was matched.
    """
    nonempty_files = [
        file for file in data_files if file.size
    ]  # Empty files stay in saved fingerprints.
    sidecars = [file for file in nonempty_files if _SIDECAR_NAME.search(file.name)]
    is_byte_level = dtype is not None and np.dtype(dtype).itemsize == 1
    if is_byte_level and len(sidecars) == len(nonempty_files):
        return data_files  # Text is valid input for a byte-level model.
    named_paths = {os.path.abspath(os.path.expanduser(path)) for path in patterns} | {*patterns}
    for file in sidecars:
        is_ambiguous = is_byte_level and file.name.endswith(".txt")
        if is_ambiguous or file.path in named_paths or len(sidecars) == len(nonempty_files):
            raise PipelineError(
                f"{file} has the name of an index or metadata file, not of token ids. Give "
                "read_tokens a glob that matches only ids, such as '*.bin', or use read_megatron "
                "for a .bin file with its .idx."
            )
    excluded = {*sidecars}
    _reject_companions([file for file in nonempty_files if file not in excluded])
    if sidecars:
        log.info("Skipped %d metadata files, such as %s", len(sidecars), sidecars[0])
    return [file for file in data_files if file not in excluded]


def _reject_companions(data_files: list[File]) -> None:
    """Rejects a.bin.mask beside a.bin, and an array of offsets among arrays of ids."""
    names = {file.name for file in data_files}
    has_other_arrays = not all(map(_INDEX_ARRAY_NAME.search, names))
    for file in data_files:
        stem, _, extension = file.name.rpartition(".")
        is_index = has_other_arrays and _INDEX_ARRAY_NAME.search(file.name)
        if is_index or (stem in names and extension.isalpha()):
            raise PipelineError(
                f"{file} is named like an index or a companion of the files beside it. Give "
                "read_tokens a glob that does not match it. If it holds token ids, rename it."
            )


def read_layout(
    view: FileView, requested_dtype: str | None, length: int, max_errors: int
) -> TokenLayout:
    """Returns where and in which type a file holds its ids.

    Args:
        view: The file.
        requested_dtype: The `dtype` argument of read_tokens.
        length: The ids in a row.
        max_errors: How many of the rows that a header counts may lie past the file's end.

    Raises:
        PipelineError: The file is of another format, is incomplete, or has another dtype.
    """
    file, head = view.file, view.read(0, _HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _read_npy_header(file, io.BytesIO(view.read(0, _NPY_HEAD_BYTES)), requested_dtype)
        return _check_size(file, layout, length, max_errors)
    _reject_other_formats(file, head, requested_dtype)
    header_dtype = _LLMC_DTYPES.get(int.from_bytes(head[:4], "little"))
    if (dtype_name := requested_dtype or header_dtype) is None:
        raise PipelineError(
            f"{file} does not record the type of its tokens. Give read_tokens a dtype, such as "
            "'uint16'."
        )
    dtype = np.dtype(dtype_name)
    offset = _LLMC_HEADER_BYTES if header_dtype else 0
    header_count = int.from_bytes(head[8:12], "little")
    layout = TokenLayout(
        dtype, offset, header_count if header_dtype else file.size // dtype.itemsize
    )
    size = offset + layout.token_count * dtype.itemsize
    # A short file is truncated only if `dtype` is the header's. Another one may be too wide.
    if file.size > size or (file.size < size and not (header_dtype and dtype == header_dtype)):
        raise PipelineError(
            f"{file} has {file.size} bytes, which does not fit tokens of {dtype}. The dtype is "
            "wrong, or the file is incomplete."
        )
    return _check_size(file, layout, length, max_errors)


def _check_size(file: File, layout: TokenLayout, length: int, max_errors: int) -> TokenLayout:
    size = layout.offset + layout.token_count * layout.dtype.itemsize
    if size > min(file.size + max_errors * length * layout.dtype.itemsize, MAX_FILE_BYTES):
        message = (
            f"{file} is damaged or incomplete: it has {file.size} bytes, but its header counts "
            f"{size}. Copy it again."
        )
        if max_errors:
            message += f" More rows are missing than max_errors={max_errors}."
        raise PipelineError(message)
    return layout


def _reject_other_formats(file: File, head: bytes, requested_dtype: str | None) -> None:
    if codec := compression.detect_codec(head) if compression.is_expected(file) else None:
        raise PipelineError(f"{file} is a {codec.name} file, and cannot be mapped. Decompress it.")
    for signature, description, hint in _CONTAINERS:
        if re.match(signature, head, re.DOTALL):
            raise PipelineError(f"{file} is {description}, not token ids. {hint}.")
    if (requested_dtype is None or np.dtype(requested_dtype).itemsize > 1) and _TEXT.fullmatch(
        head
    ):
        raise PipelineError(
            f"{file} is text that starts with {head[:16].decode()!r}, not token ids. Give "
            "read_tokens a glob that does not match it, or use read_text."
        )


def _read_npy_header(file: File, head: io.BytesIO, requested_dtype: str | None) -> TokenLayout:
    npy = np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0
            if npy.read_magic(head) == (1, 0)
            else npy.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(head)
        if min(shape, default=0) < 0:
            raise ValueError(f"it has the shape {shape}")
    except Exception as error:  # NumPy propagates the errors of Python's parser.
        raise PipelineError(f"{file} is a damaged or incomplete .npy file: {error}.") from None
    token_count = math.prod(shape)
    if dtype.kind not in "iu" or (is_fortran_order and token_count not in (0, *shape)):
        raise PipelineError(f"{file} holds {dtype}, and tokens must be integers in C order.")
    if requested_dtype is not None and dtype != requested_dtype:
        raise PipelineError(
            f"{file} holds {dtype}, not {np.dtype(requested_dtype)}. Leave dtype out."
        )
    return TokenLayout(dtype, head.tell(), token_count)
