"""Files as memory, for the formats that are read at random.

A local file is mapped. An object in a store has a sparse copy in scratch, which is mapped
instead and shared by the worker's processes. A format says which bytes it needs before it looks at
them, and the pages that the copy lacks are fetched.
"""

import os
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from feedline.protocol.columns import expand_ranges
from feedline.storage import files, object_store
from feedline.storage.files import File
from feedline.storage.scratch_cache import ScratchCache

# A block of a shuffle may touch every file. Linux allows a process 65,530 maps.
MAX_MAPS = 16384
# Less would save a request little time, and more would waste a record's request on adjacent ones.
PAGE = 64 << 10
# A request, and the requests of one round, whose replies are all in memory at once.
_REQUEST_PAGES, _ROUND_PAGES = 32, 256


def map_path(path: str) -> pa.Buffer:
    """Returns a memory map of `path`. Unlike Python's, it holds no file descriptor."""
    with pa.memory_map(path) as mapped:
        return mapped.read_buffer()


def get_path(copy: BinaryIO) -> str:
    """Returns a path for the open scratch file `copy`, which may have been deleted."""
    return f"/dev/fd/{copy.fileno()}"


class FileView:
    """A file whose bytes are all readable through `data`."""

    is_sparse = False

    def __init__(self, file: File, path: str, retained: dict[Any, Any] | None = None) -> None:
        self.file, self.path, self._retained = file, path, {} if retained is None else retained
        self.data: pa.Buffer = self.get_or_create(map_path, path, name="data")

    def get_or_create[Value](
        self, create: Callable[..., Value], *arguments: Any, name: Hashable = None
    ) -> Value:
        """Returns `create(*arguments)`, which is retained for as long as the file stays mapped.

        The result must not refer to this view, whose files may be closed by the next use.
        """
        name = name or create
        if name not in self._retained:
            self._retained[name] = create(*arguments)
        return self._retained[name]

    def fetch_ranges(self, starts: ArrayLike, stops: ArrayLike) -> None:
        """Makes the ranges from `starts` to `stops` of `data` readable, within the file's size."""

    def read(self, start: int, count: int) -> bytes:
        """Returns `count` bytes from `start`, or fewer at the end of the file."""
        if not 0 <= start < self.file.size or count <= 0:
            return b""
        self.fetch_ranges(start, start + count)
        return self.data[start : min(start + count, self.file.size)].to_pybytes()


class _SparseFileView(FileView):
    is_sparse = True

    def __init__(
        self, file: File, copy: BinaryIO, page_flags: BinaryIO, scratch: ScratchCache | None
    ) -> None:
        """`page_flags` has a byte for each page, which is set once the page is in `copy`."""
        super().__init__(
            file, get_path(copy), scratch.get_retained_values(copy) if scratch else None
        )
        self._copy, self._page_flags, self._scratch = copy.fileno(), page_flags.fileno(), scratch
        self._is_page_present = np.frombuffer(map_path(get_path(page_flags)), np.uint8)

    def fetch_ranges(self, starts: ArrayLike, stops: ArrayLike) -> None:
        starts, stops = (np.ravel(ends).clip(0, self.file.size) for ends in (starts, stops))
        firsts, lasts = starts[starts < stops] // PAGE, (stops[starts < stops] - 1) // PAGE
        pages = expand_ranges(firsts, lasts + 1 - firsts)
        if not len(missing := np.unique(pages[self._is_page_present[pages] == 0])):
            return
        starts_request = (np.diff(missing) > 1) | (missing[1:] % _REQUEST_PAGES == 0)
        runs = [
            (run.item(0), len(run)) for run in np.split(missing, np.flatnonzero(starts_request) + 1)
        ]
        rounds = np.cumsum([0, *(count for _, count in runs[:-1])]) // _ROUND_PAGES
        for start, stop in pairwise(np.flatnonzero(np.diff(rounds, prepend=-1, append=-1))):
            self._fetch_runs(runs[start:stop])

    def _fetch_runs(self, runs: list[tuple[int, int]]) -> None:
        def fetch_run(run: tuple[int, int]) -> bytes:
            stop = min(sum(run) * PAGE, file.size)
            response = object_store.fetch(file.path, run[0] * PAGE, stop, file.modified)
            verified.append(bool(file.modified) and response.version == file.modified)
            return response.data

        verified: list[bool] = []
        # Checked before they are written, as other processes may be reading these pages by now.
        with (file := self.file).unchanged(lambda: all(verified)):
            fetched = files.map_concurrently(fetch_run, runs, len(runs) > 1)
        for (first, count), data in zip(runs, fetched, strict=True):
            _write_fully(self._copy, data, first * PAGE)
            _write_fully(self._page_flags, b"\1" * count, first)
        if self._scratch:
            self._scratch.record_growth(sum(map(len, fetched)))


def _write_fully(descriptor: int, data: bytes, offset: int) -> None:
    while data:  # A disk that fills up takes a part, and says so at the next write.
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def open_view(file: File, scratch: ScratchCache | None = None) -> AbstractContextManager[FileView]:
    """Returns a view of `file`, which is not empty. Without `scratch`, nothing is retained."""
    if file.is_remote:
        return _open_sparse_view(file, scratch)
    return nullcontext(open_local_view(file) if scratch else FileView(file, file.path))


@lru_cache(maxsize=MAX_MAPS)
def open_local_view(file: File) -> FileView:
    """Returns a view of `file`, which is on disk and not empty. It stays mapped.

    Raises:
        PipelineError: The size of the file has changed.
    """
    if (view := FileView(file, file.path)).data.size != file.size:  # Kernels rely on that size.
        raise file.changed()
    return view


@contextmanager
def _open_sparse_view(file: File, scratch: ScratchCache | None) -> Iterator[FileView]:
    pair = scratch.open_pair(file.key) if scratch else (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
    copy, page_flags = pair
    with copy, page_flags, scratch.evict_while_writing() if scratch else nullcontext():
        for stream, size in ((copy, file.size), (page_flags, -(-file.size // PAGE))):
            if os.fstat(stream.fileno()).st_size != size:
                stream.truncate(size)
        yield _SparseFileView(file, copy, page_flags, scratch)
