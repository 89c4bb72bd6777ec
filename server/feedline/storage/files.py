"""Finds a source's files, on disk or in object storage, and fixes which ones they are."""

import io
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from stat import S_ISREG
from typing import BinaryIO

from feedline.common.hashing import digest_bytes
from feedline.protocol.errors import PipelineError
from feedline.storage import listing, object_store, sidecars, store_clients

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SAMPLE_BYTES = 4096
_MAX_EXPANDED_NAMES = 1 << 22
_FILE_SCHEME = re.compile(r"^file://(localhost(?=/))?")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


class NoMatchingFilesError(PipelineError):
    """A path or glob matches no file."""


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when its source was listed."""

    path: str  # Absolute, or a URL.
    name: str  # Relative to the source's other files, so that a data set can be moved.
    size: int
    sample: str  # A digest of its start, middle and end, or the store's tag for its content.
    modified: str  # Changes when the file does. Never part of a fingerprint.
    is_remote: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_remote", object_store.is_url(self.path))

    def __hash__(self) -> int:
        return hash(self.path)  # Faster than all fields, and a block looks up each of its files.

    def __str__(self) -> str:
        return object_store.redact_url(self.path)

    @property
    def key(self) -> str:
        """Names this version of the file on this machine."""
        return digest_bytes(
            f"{self.path} {self.size} {self.sample} {self.modified}".encode(
                errors="surrogateescape"
            )
        )

    @contextmanager
    def open(self, expect: tuple[int, int] | None = None) -> Iterator[BinaryIO]:
        """A seekable stream. On leaving, it raises if the file is not the one that was listed.

        `expect` is a range of bytes that will be read, which then takes one request.
        """
        if not self.is_remote:
            with self.unchanged(), open(self.path, "rb") as stream:
                yield stream
            return
        reader = object_store.RangeReader(self.path, self.size, self.modified, expect)
        with (
            self.unchanged(lambda: reader.is_verified),
            io.BufferedReader(reader, object_store.HEADER_BYTES) as buffered,
        ):
            yield buffered

    @contextmanager
    def unchanged(self, is_verified: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Checks the file after a read, and after a failure too, which a change would explain.

        `is_verified` tells whether the responses have proved the version, which saves a request.
        """
        try:
            yield
        except Exception:
            with suppress(OSError):  # The store may be down, and then the first error says more.
                self.check()
            raise
        if not is_verified():
            self.check()

    def check(self) -> None:
        """Raises if the file has changed, and with it whatever was read from it so far."""
        if self.is_remote:
            size, tag, modified = object_store.stat(self.path)
            if tag and tag == self.sample:  # It may have been uploaded again, with equal content.
                modified = self.modified
        else:
            stat = os.stat(self.path)
            size, modified = stat.st_size, str(stat.st_mtime_ns)
        if (size, modified) != (self.size, self.modified):
            raise self.changed()

    def changed(self) -> PipelineError:
        """Returns the error that says that this file has changed."""
        return PipelineError(
            f"{self} was changed after the pipeline was opened. Leave a running job's files as "
            "they are, and open a new Loader to read the new ones."
        )


def validate_patterns(paths: Paths) -> tuple[str, ...]:
    """Returns `paths`, which is one path or several, as strings without the file:// scheme."""
    entries = [paths] if isinstance(paths, str | os.PathLike) else paths
    return tuple(_FILE_SCHEME.sub("", os.fspath(path)) for path in entries)


def describe_call(name: str, patterns: tuple[str, ...]) -> str:
    """Returns the call of the source `name` on `patterns`, for messages. It has no secrets."""
    description = (
        repr(object_store.redact_url(patterns[0]))
        if len(patterns) == 1
        else f"{len(patterns)} paths"
    )
    return f"{name}({description})"


def is_io_error(error: BaseException) -> bool:
    """Returns whether `error` is an I/O error. Codecs raise OSError too, but without an errno."""
    return isinstance(error, OSError) and bool(error.errno)


def exists(path: str) -> bool:
    """Returns whether `path`, taken literally, names a readable file."""
    if object_store.is_url(path):
        return listing.is_file(path)
    return os.path.isfile(os.path.expanduser(path))


def list_paths(pattern: str) -> list[str]:
    """Returns the paths that `pattern` matches, including sidecars, without opening them."""
    return [match.path for match in listing.expand_pattern(pattern).matches]


def find_files(patterns: tuple[str, ...]) -> list[File]:
    """The files that paths, directories and globs name: each pattern's in sorted order, each once.

    Sidecars that a directory or a wildcard matches, such as a README or a checksum, are left out.

    Raises:
        NoMatchingFilesError: A pattern matches no file.
        PipelineError: A pattern matches only sidecars, or a file is a Git LFS pointer or a pipe.
        OSError: A directory or a file could not be read.
    """
    if not (expanded := expand_patterns(patterns)):
        raise PipelineError("The list of files is empty. Give at least one path or glob.")
    is_concurrent = any(map(object_store.is_url, expanded))
    expansions = map_concurrently(_expand_required, expanded, is_concurrent)
    named_paths = {
        match.path
        for expansion in expansions
        if sidecars.is_explicit(expansion)
        for match in expansion.matches
    }
    matches = {
        match.path: match
        for pattern, expansion in zip(expanded, expansions, strict=True)
        for match in sidecars.remove_sidecars(expansion, pattern, named_paths)
    }
    display_paths = list(map(object_store.strip_credentials, matches))
    # The length of the directories that all share. os.path.commonpath would mangle URLs.
    first, last = min(display_paths, default=""), max(display_paths, default="")
    ends = [index + 1 for index, character in enumerate(first) if character == "/"]
    root = max((end for end in ends if last.startswith(first[:end])), default=0)
    pairs = zip(matches.values(), (path[root:] for path in display_paths), strict=True)
    return map_concurrently(lambda pair: _create_file(*pair), pairs, is_concurrent)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], is_concurrent: bool
) -> list[Result]:
    """Returns `function` of each of `items`, in order, from threads if `is_concurrent`."""
    if not is_concurrent:
        return list(map(function, items))
    with ThreadPoolExecutor(store_clients.MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, items))


def expand_patterns(patterns: tuple[str, ...]) -> list[str]:
    """Returns `patterns` with {000..127} and {a,b} expanded.

    Raises:
        PipelineError: The braces of one pattern stand for too many names.
    """
    for pattern in patterns:
        if (
            math.prod(_list_choices(braces)[0] for braces in _BRACES.finditer(pattern))
            > _MAX_EXPANDED_NAMES
        ):
            raise PipelineError(
                f"The braces in {object_store.redact_url(pattern)!r} stand for more than the limit "
                f"of {_MAX_EXPANDED_NAMES} names. Correct the range, or use a glob."
            )
    return [
        name
        for pattern in patterns
        for name in ([pattern] if _has_literal_braces(pattern) else _expand_braces(pattern))
    ]


def _has_literal_braces(pattern: str) -> bool:
    return _BRACES.search(pattern) is not None and listing.is_existing_name(pattern)


def _list_choices(braces: re.Match[str]) -> tuple[int, Iterable[str]]:
    """Returns how many strings one pair of `braces` stands for, and those strings."""
    first, last, alternatives = braces.groups()
    if alternatives:
        return alternatives.count(",") + 1, alternatives.split(",")
    step = 1 if int(first) <= int(last) else -1
    width = max((len(end) for end in (first, last) if end.startswith("0")), default=1)
    numbers = range(int(first), int(last) + step, step)
    return abs(int(last) - int(first)) + 1, (f"{number:0{width}}" for number in numbers)


def _expand_braces(pattern: str) -> Iterator[str]:
    braces = _BRACES.search(pattern)
    if braces is None or os.path.exists(pattern):
        yield pattern
        return
    for choice in _list_choices(braces)[1]:
        yield from _expand_braces(pattern[: braces.start()] + choice + pattern[braces.end() :])


def _expand_required(pattern: str) -> listing.Expansion:
    if (expansion := listing.expand_pattern(pattern)).matches:
        return expansion
    if object_store.is_url(pattern):
        raise NoMatchingFilesError(
            f"No file matches {object_store.redact_url(pattern)!r}. Check the name, and that the "
            "workers' credentials let them list and read it."
        )
    raise NoMatchingFilesError(
        f"No file matches {pattern!r}, looking from {os.getcwd()}. Paths are read on the "
        "workers, relative to the directory in which they were started."
    )


def _create_file(match: listing.Match, name: str) -> File:
    if match.stat is None:
        if not S_ISREG(
            (stat := os.stat(match.path)).st_mode
        ):  # A pipe would look like an empty file.
            raise PipelineError(
                f"{match.path} is a pipe or a device, which cannot be read twice. Save it first."
            )
        with open(match.path, "rb", buffering=0) as stream:
            samples = _read_samples(
                lambda start, count: os.pread(stream.fileno(), count, start), stat.st_size
            )
        sidecars.refuse_lfs_pointer(match.path, samples)
        return File(match.path, name, stat.st_size, digest_bytes(samples), str(stat.st_mtime_ns))
    size, tag, modified = match.stat
    if not tag or size in sidecars.LFS_POINTER_SIZES:
        samples = _read_samples(
            lambda start, count: object_store.fetch(match.path, start, start + count).data, size
        )
        sidecars.refuse_lfs_pointer(match.path, samples)
        tag = tag or digest_bytes(samples)
    return File(match.path, name, size, tag, modified)


def _read_samples(read: Callable[[int, int], bytes], size: int) -> bytes:
    """Returns the start, middle and end of a file, joined."""
    starts = (0, size // 2, max(size - _SAMPLE_BYTES, 0))
    if size <= len(starts) * _SAMPLE_BYTES:  # They overlap, so one read gives all.
        content = read(0, size)
        return b"".join(content[start : start + _SAMPLE_BYTES] for start in starts)
    return b"".join(read(start, _SAMPLE_BYTES) for start in starts)


def digest_files(files: list[File], arguments: object = None) -> str:
    """Returns a digest of the contents of `files`, and of the `arguments` that read them."""
    entries = [(file.name, file.size, file.sample) for file in files]
    return digest_bytes(repr(entries if arguments is None else (entries, arguments)).encode())


def digest_mtimes(files: list[File]) -> str:
    """Returns a digest of the paths and modification times of `files` on this machine."""
    return digest_bytes("".join(file.key for file in files).encode())
