"""Token ids in memory-mapped files: Megatron's .bin with its .idx, and flat arrays."""

import struct
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Requirements
from feedline.core.table import Column
from feedline.protocol.columns import Ragged, compute_offsets
from feedline.protocol.errors import PipelineError
from feedline.sources import token_layouts
from feedline.sources.base.bad_records import BadRecordError
from feedline.sources.base.mapped_files import (
    FileRecords,
    MappedSource,
    read_metadata,
    restore_order,
)
from feedline.sources.base.random_access import Records
from feedline.storage import file_views, files, limits, object_store
from feedline.storage.file_views import FileView
from feedline.storage.files import File

_INDEX_HEADER = struct.Struct("<9sQBQQ")
# fairseq's index, from which Megatron's derives, has neither boundaries nor a count of them.
_FAIRSEQ_HEADER_BYTES = _INDEX_HEADER.size - 8
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_FAIRSEQ_DTYPES = {**_INDEX_DTYPES, 9: "<u4", 10: "<u8"}
_EMPTY_BUFFER = pa.py_buffer(b"")


class _TokenSelection(NamedTuple):
    """Selected records of one file. Its buffers keep their memory mapped."""

    file: File
    indices: Indices
    dtype: np.dtype[Any]
    token_buffer: pa.Buffer
    index_buffer: pa.Buffer = _EMPTY_BUFFER  # Megatron's .idx file.


class _TokenRecords(FileRecords):
    """A shuffled block has few records of each file, so all files are handled in one call."""

    _stored_dtypes: set[np.dtype[Any]]

    @abstractmethod
    def get_byte_ranges(self, selections: list[_TokenSelection]) -> tuple[Indices, Indices]:
        """Returns the byte offset in its file and the size of each record in `selections`."""

    def join_records(self, parts: list[_TokenSelection], order: Indices) -> Column:
        from feedline.sources import token_kernels

        starts, sizes = self.get_byte_ranges(parts)
        addresses = starts + _repeat_per_record(
            parts, [part.token_buffer.address for part in parts]
        )
        sizes = sizes[order]
        offsets = compute_offsets(sizes)
        data = np.empty(offsets[-1], np.uint8)
        token_kernels.copy_ranges(addresses[order], sizes, data)
        dtype = np.result_type(np.uint8, *self._stored_dtypes)
        # Ids are int32 like a tokenizer's, so that arithmetic on them does not wrap around.
        dtype = np.dtype(np.int32) if np.can_cast(dtype, np.int32) else dtype.newbyteorder("=")
        if len(self._stored_dtypes) > 1:
            dtypes = restore_order([[part.dtype] * len(part.indices) for part in parts], order)
            rows = list(map(np.frombuffer, Ragged(offsets, data).to_rows(), dtypes, strict=True))
            return {"tokens": Ragged.from_rows(rows, dtype)}
        (stored_dtype,) = self._stored_dtypes
        values = data.view(stored_dtype).astype(dtype, copy=False)
        return {"tokens": Ragged(offsets // stored_dtype.itemsize, values)}

    def _fetch_tokens(
        self, selection: _TokenSelection, remote_file: File, context: BlockContext
    ) -> _TokenSelection:
        """Returns `selection` with a `token_buffer` that holds its ranges of `remote_file`."""
        starts, sizes = self.get_byte_ranges([selection])
        with file_views.open_view(remote_file, context.scratch) as view:
            view.fetch_ranges(starts, starts + sizes)
            return selection._replace(token_buffer=view.data)


def _get_stored_dtypes(dtypes: dict[File, np.dtype[Any]]) -> set[np.dtype[Any]]:
    """Returns the files' distinct types. Raises PipelineError if only a float holds them all."""
    file_by_dtype = {dtype: file for file, dtype in dtypes.items()}
    for wide, other in permutations(file_by_dtype, 2):
        if wide.kind in "iu" and wide.itemsize == 8 and np.result_type(wide, other).kind == "f":
            raise PipelineError(
                f"{file_by_dtype[wide]} holds {wide} and {file_by_dtype[other]} holds {other}, and "
                "no integer type holds both. Save them in one type, or read them as two sources."
            )
    return {*file_by_dtype}


def _check_truncation(stops: Indices, file_sizes: Indices) -> None:
    for row in np.flatnonzero(stops > file_sizes)[:1]:
        raise BadRecordError(
            f"its tokens end at byte {stops[row]}, but their file has {file_sizes[row]} bytes. "
            "Copy it again"
        )


def _repeat_per_record(selections: list[_TokenSelection], values: list[Any]) -> Indices:
    """Returns `values[i]` once for each record of `selections[i]`."""
    record_counts = [len(selection.indices) for selection in selections]
    return np.array(values, np.int64).repeat(record_counts, axis=0)


@dataclass(frozen=True)
class Megatron(MappedSource):
    """The source of `read_megatron`. A record is a document."""

    def describe(self) -> str:
        return files.describe_call("read_megatron", self.patterns)

    def open_records(self, requirements: Requirements) -> Records:
        patterns = files.expand_patterns(self.patterns)
        has_urls = any(map(object_store.is_url, patterns))
        matches = files.map_concurrently(_list_stems, patterns, has_urls)
        stems = dict.fromkeys(stem for pattern_stems in matches for stem in pattern_stems)
        paths = (stem + suffix + query for stem, query in stems for suffix in (".idx", ".bin"))
        return _MegatronRecords(files.find_files(tuple(paths)), self.max_errors)


def _list_stems(pattern: str) -> list[tuple[str, str]]:
    """Returns each pair's path without the extension, and its URL query.

    `pattern` may match the .idx files, the .bin files, both, or their common prefix.
    """
    matches = files.list_paths(pattern) or files.list_paths(
        ".idx".join(object_store.split_url(pattern))
    )
    urls = map(object_store.split_url, matches)
    if stems := [(path[:-4], query) for path, query in urls if path.endswith((".idx", ".bin"))]:
        return stems
    if not matches:
        files.find_files((pattern,))  # Raises NoMatchingFilesError, with the search location.
    raise PipelineError(
        f"{object_store.redact_url(pattern)!r} matches no Megatron .idx or .bin file."
    )


class _IndexHeader(NamedTuple):
    dtype: np.dtype[Any]
    sequence_count: int
    document_count: int
    has_boundaries: bool  # Without them, each sequence is a document.
    header_bytes: int = _INDEX_HEADER.size

    def get_array_offsets(self) -> tuple[int, int, int, int]:
        """Returns the byte offsets of the lengths, sequence offsets, boundaries, and their end."""
        lengths_start = self.header_bytes
        boundaries_start = lengths_start + 12 * self.sequence_count
        boundary_count = self.document_count + 1 if self.has_boundaries else 0
        return (
            lengths_start,
            lengths_start + 4 * self.sequence_count,
            boundaries_start,
            boundaries_start + 8 * boundary_count,
        )


class _MegatronRecords(_TokenRecords):
    """`data_files` alternates between an .idx file and its .bin file."""

    def __init__(self, data_files: list[File], max_errors: int) -> None:
        file_metadata = read_metadata(_read_index_metadata, data_files[::2])
        self._pairs: dict[File, tuple[_IndexHeader, File]] = {}
        # The columns that `token_kernels.locate_documents` takes, then the .bin file's size.
        self._kernel_metadata: dict[File, tuple[int, ...]] = {}
        for file, token_file in zip(data_files[::2], data_files[1::2], strict=True):
            header, token_bytes = (
                file_metadata[file] if file.size else (_parse_index_header(file, b""), 0)
            )
            _check_token_file_size(file, header, token_file, token_bytes, max_errors)
            self._pairs[file] = header, token_file
            self._kernel_metadata[file] = (
                *header.get_array_offsets()[:3],
                header.sequence_count,
                header.dtype.itemsize,
                token_bytes,
                header.has_boundaries,
                token_file.size,
            )
        headers = {file: header for file, (header, _) in self._pairs.items()}
        self._stored_dtypes = _get_stored_dtypes(
            {file: header.dtype for file, header in headers.items()}
        )
        document_counts = {file: header.document_count for file, header in headers.items()}
        token_count = sum(
            token_file.size // header.dtype.itemsize for header, token_file in self._pairs.values()
        )
        super().__init__(data_files, document_counts, 4 * token_count)

    def list_backing_files(self, file: File) -> tuple[File, ...]:
        return file, self._pairs[file][1]

    def read_records(self, file: File, indices: Indices, context: BlockContext) -> _TokenSelection:
        header, token_file = self._pairs[file]
        if not file.is_remote:
            token_buffer = (
                file_views.open_local_view(token_file).data if token_file.size else _EMPTY_BUFFER
            )
            index_buffer = file_views.open_local_view(file).data
            return _TokenSelection(file, indices, header.dtype, token_buffer, index_buffer)
        with file_views.open_view(file, context.scratch) as view:
            _fetch_index_entries(view, header, indices)
            selection = _TokenSelection(file, indices, header.dtype, _EMPTY_BUFFER, view.data)
        return self._fetch_tokens(selection, token_file, context) if token_file.size else selection

    def get_byte_ranges(self, selections: list[_TokenSelection]) -> tuple[Indices, Indices]:
        from feedline.sources import token_kernels

        metadata = _repeat_per_record(
            selections, [self._kernel_metadata[selection.file] for selection in selections]
        )
        metadata[:, :3] += _repeat_per_record(
            selections, [[selection.index_buffer.address] for selection in selections]
        )
        indices = np.concatenate([selection.indices for selection in selections])
        starts, sizes = np.zeros((2, len(indices)), np.int64)
        if token_kernels.locate_documents(metadata, indices, starts, sizes) >= 0:
            raise BadRecordError("the index is damaged. Copy it again")
        _check_truncation(starts + sizes, metadata[:, 7])
        if sizes.max() > limits.MAX_RECORD_BYTES:
            record_files = [selection.file for selection in selections for _ in selection.indices]
            limits.check_record(record_files[sizes.argmax()], int(sizes.max()))
        return starts, sizes


def _check_token_file_size(
    index_file: File, header: _IndexHeader, token_file: File, expected_bytes: int, max_errors: int
) -> None:
    """Accepts a truncated `token_file` only if it lacks at most `max_errors` documents."""
    if token_file.size == expected_bytes:
        return
    message = (
        f"{token_file} has {token_file.size} bytes, but its index counts {expected_bytes}. One is "
        "incomplete, or they are from different runs. Copy both again."
    )
    if max_errors and token_file.size < expected_bytes:
        last_required = header.document_count - max_errors - 1
        if (
            expected_bytes <= token_layouts.MAX_FILE_BYTES
            and _get_document_end(index_file, header, last_required) <= token_file.size
        ):
            return
        message += f" More documents are missing than max_errors={max_errors}."
    raise PipelineError(message)


def _fetch_index_entries(view: FileView, header: _IndexHeader, indices: Indices) -> None:
    """Fetches the bytes that `token_kernels.locate_documents` reads for these documents."""
    lengths_start, offsets_start, boundaries_start, _ = header.get_array_offsets()
    first, end = indices, indices + 1
    if header.has_boundaries:
        view.fetch_ranges(boundaries_start + 8 * indices, boundaries_start + 8 * (indices + 2))
        boundaries = np.frombuffer(view.data, "<i8", header.document_count + 1, boundaries_start)
        first, end = boundaries[first], boundaries[end]
    starts = lengths_start + 4 * first, offsets_start + 8 * first, offsets_start + 8 * end
    view.fetch_ranges(starts, (lengths_start + 4 * end, starts[1] + 8, starts[2] + 8))


def _get_document_end(file: File, header: _IndexHeader, index: int) -> int:
    """Returns the byte offset in the .bin file at which a document other than the last ends."""
    if index < 0:
        return 0
    with file_views.open_view(file) as view:
        _fetch_index_entries(view, header, np.array([index]))
        _, offsets, boundaries = _get_index_arrays(view, header)
        end = boundaries[index + 1] if header.has_boundaries else index + 1
        return offsets[end] if 0 <= end < header.sequence_count else token_layouts.MAX_FILE_BYTES


def _get_index_arrays(view: FileView, header: _IndexHeader) -> list[memoryview]:
    """Returns the sequence lengths, the sequence offsets and the document boundaries."""
    data = memoryview(view.data).cast("B")
    lengths_start, offsets_start, boundaries_start, end = header.get_array_offsets()
    return [
        data[lengths_start:offsets_start].cast("i"),
        data[offsets_start:boundaries_start].cast("q"),
        data[boundaries_start:end].cast("q"),
    ]


def _parse_index_header(file: File, head: bytes) -> _IndexHeader:
    magic, version, dtype_code, sequence_count, boundary_count = _INDEX_HEADER.unpack(
        head.ljust(_INDEX_HEADER.size, b"\xff")
    )
    is_fairseq = file.size == _FAIRSEQ_HEADER_BYTES + 12 * sequence_count
    dtypes = _FAIRSEQ_DTYPES if is_fairseq else _INDEX_DTYPES
    if magic.startswith(b"TNTIDX"):
        raise PipelineError(
            f"{file} is in Megatron's legacy lazy format (TNTIDX), which is not supported. Write "
            "it again with --dataset-impl mmap."
        )
    if (magic, version) != (_INDEX_MAGIC, 1) or dtype_code not in dtypes:
        raise PipelineError(
            f"{file} is not a Megatron index (MMIDIDX, version 1). For tokens without an index, "
            "use read_tokens."
        )
    dtype = np.dtype(dtypes[dtype_code])
    if is_fairseq:
        return _IndexHeader(dtype, sequence_count, sequence_count, False, _FAIRSEQ_HEADER_BYTES)
    # A builder that is given no document ends, as in a merge, writes only the boundary 0.
    expected_bytes = _INDEX_HEADER.size + 12 * sequence_count + 8 * boundary_count
    if boundary_count <= 1 and file.size == expected_bytes:
        return _IndexHeader(dtype, sequence_count, sequence_count, False)
    return _IndexHeader(dtype, sequence_count, boundary_count - 1, True)


def _read_index_metadata(view: FileView) -> tuple[_IndexHeader, int]:
    """Returns the header of an .idx file, and the size that its .bin file must have."""
    header = _parse_index_header(view.file, view.read(0, _INDEX_HEADER.size))
    array_ends = header.get_array_offsets()[1:]
    if header.document_count >= 0 and array_ends[-1] <= view.file.size:
        view.fetch_ranges(np.array(array_ends) - 8, np.array(array_ends) + 8)
        lengths, offsets, boundaries = _get_index_arrays(view, header)
        sequence_count = header.sequence_count
        if not header.has_boundaries or (boundaries[0], boundaries[-1]) == (0, sequence_count):
            token_bytes = offsets[-1] + lengths[-1] * header.dtype.itemsize if sequence_count else 0
            return header, token_bytes
    raise PipelineError(f"{view.file} is a damaged or incomplete Megatron index. Copy it again.")


@dataclass(frozen=True)
class FlatTokens(MappedSource):
    """The source of `read_tokens`.

    Attributes:
        length: The tokens in a record. A file's last record is shorter, so that no token is lost.
        dtype: The type of the tokens, or None to take it from each file's header.
    """

    length: int
    dtype: str | None

    def describe(self) -> str:
        return files.describe_call("read_tokens", self.patterns)

    def open_records(self, requirements: Requirements) -> Records:
        data_files = token_layouts.select_token_files(
            files.find_files(self.patterns), self.patterns, self.dtype
        )
        return _FlatTokenRecords(data_files, self.length, self.dtype, self.max_errors)


class _FlatTokenRecords(_TokenRecords):
    def __init__(
        self, data_files: list[File], length: int, dtype: str | None, max_errors: int
    ) -> None:
        self._length = length
        read_layout = partial(
            token_layouts.read_layout, requested_dtype=dtype, length=length, max_errors=max_errors
        )
        self._layouts = layouts = read_metadata(read_layout, data_files)
        self._stored_dtypes = _get_stored_dtypes(
            {file: layout.dtype for file, layout in layouts.items()}
        )
        record_counts = {file: -(-layout.token_count // length) for file, layout in layouts.items()}
        token_count = sum(layout.token_count for layout in layouts.values())
        super().__init__(data_files, record_counts, 4 * token_count, (length, dtype))

    def read_records(self, file: File, indices: Indices, context: BlockContext) -> _TokenSelection:
        dtype = self._layouts[file].dtype
        if file.is_remote:
            selection = _TokenSelection(file, indices, dtype, _EMPTY_BUFFER)
            return self._fetch_tokens(selection, file, context)
        return _TokenSelection(file, indices, dtype, file_views.open_local_view(file).data)

    def get_byte_ranges(self, selections: list[_TokenSelection]) -> tuple[Indices, Indices]:
        metadata = []
        for selection in selections:
            dtype, offset, token_count = self._layouts[selection.file]
            length = min(self._length, token_count)
            metadata.append((offset, dtype.itemsize, token_count, length, selection.file.size))
        offsets, itemsizes, token_counts, lengths, file_sizes = _repeat_per_record(
            selections, metadata
        ).T
        first_tokens = lengths * np.concatenate([selection.indices for selection in selections])
        starts = offsets + itemsizes * first_tokens
        sizes = itemsizes * np.minimum(lengths, token_counts - first_tokens)
        _check_truncation(starts + sizes, file_sizes)
        return starts, sizes
