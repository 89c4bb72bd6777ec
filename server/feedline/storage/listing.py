"""Expands a path, a directory or a glob, by the same rules on disk and in every store.

A listing is complete or it raises: no directory is omitted because it could not be listed.
"""

import errno
import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter
from stat import S_ISDIR
from typing import NamedTuple

from feedline.protocol.errors import PipelineError
from feedline.storage import object_store, store_clients
from feedline.storage.store_clients import Metadata

# Directories that hold partial or duplicate copies of the data, or a file system's own files.
_INTERNAL_DIRECTORIES = {"_temporary", "_delta_log", "_spark_metadata", "__MACOSX", "lost+found"}
_NO_METADATA: Metadata = {}  # Stands for that of a local file, which a scan does not give.


class Match(NamedTuple):
    path: str
    stat: object_store.Stat | None = None  # None on disk.


class Expansion(NamedTuple):
    matches: list[Match]  # Sorted by path.
    # The last segment of the glob that selected them: "*" for a directory, None for a file's path.
    name_pattern: str | None


@dataclass
class _Directory:
    files: dict[str, Metadata] = field(default_factory=dict)
    subdirectories: set[str] = field(default_factory=set)


def is_data_name(name: str) -> bool:
    """Whether an entry of a directory is read, by the convention of Hadoop, Spark and Arrow."""
    return not name.startswith(("_", ".")) and name not in _INTERNAL_DIRECTORIES


def expand_pattern(pattern: str) -> Expansion:
    """Returns the files that `pattern` names. An existing name is never taken for a glob.

    Raises:
        OSError: A directory could not be listed.
        PipelineError: `pattern` needs a listing that its store cannot give.
    """
    if object_store.is_web_url(pattern):
        return Expansion(_match_web_url(pattern), None)
    is_remote = object_store.is_url(pattern)
    path = pattern if is_remote else os.path.expanduser(pattern)
    literal = _match_remote_literal(path) if is_remote else _match_local_literal(path)
    if literal is not None:
        return literal
    if not glob.has_magic(path):
        return Expansion([], None)
    return Expansion(_to_matches(_Walker(is_remote).match_glob(path)), path.rpartition("/")[2])


def list_files(directory: str, is_included: Callable[[str, bool], bool]) -> list[Match]:
    """Returns the files under `directory`, at any depth, sorted by path.

    `is_included` gets each entry's path relative to `directory`, and whether it is a directory.
    """
    root = directory.rstrip("/") + "/"
    if object_store.is_web_url(root):
        raise _make_web_listing_error(root)
    walker = _Walker(object_store.is_url(root))
    return _to_matches(
        (path + name, metadata)
        for path in walker.walk([root], lambda child: is_included(child[len(root) :], True))
        for name, metadata in walker.get_directory(path).files.items()
        if is_included(path[len(root) :] + name, False)
    )


def is_file(url: str) -> bool:
    """Whether the object `url` exists. Raises PermissionError if it is listed but not readable."""
    try:
        return object_store.get_metadata(url)["type"] != "directory"
    except FileNotFoundError:
        return False
    except PermissionError:  # S3 also says so of a missing key, to those who may not list it.
        if not object_store.is_web_url(url) and _is_listed(url):
            raise
        return False


def is_existing_name(pattern: str) -> bool:
    """Whether a file or a directory has exactly that name, special characters included."""
    if not object_store.is_url(pattern):
        return os.path.exists(os.path.expanduser(pattern))
    if object_store.is_web_url(pattern) or "*" in pattern:
        return False
    try:
        return _is_listed(pattern)
    except PipelineError:  # The special characters are in a bucket's or a repository's name.
        return False


def _is_listed(url: str) -> bool:
    parent, _, name = url.rstrip("/").rpartition("/")
    if parent.endswith("/") or "{" in parent.split("/")[2]:  # No bucket or host has such a name.
        return False
    try:
        return any(entry == name for entry, _ in object_store.list_entries(f"{parent}/", name))
    except PermissionError:
        return False


def _match_web_url(url: str) -> list[Match]:
    try:
        metadata = object_store.get_metadata(url)
    except FileNotFoundError:
        if "*" not in object_store.redact_url(url):
            return []
        raise _make_web_listing_error(url) from None
    if metadata["type"] == "directory":
        raise _make_web_listing_error(url)
    return _to_matches([(url, metadata)])


def _make_web_listing_error(url: str) -> PipelineError:
    return PipelineError(
        f"{object_store.redact_url(url)} is a glob or a directory, and a web server cannot be "
        "listed. Give a list of URLs, or a range such as {000..127}."
    )


def _match_local_literal(path: str) -> Expansion | None:
    try:
        is_directory = S_ISDIR(os.stat(path).st_mode)
    except FileNotFoundError, NotADirectoryError, ValueError:
        return None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return None
        raise
    if is_directory:
        return _match_directory(path)
    return Expansion([Match(os.path.abspath(path))], None)


def _match_remote_literal(url: str) -> Expansion | None:
    if "*" in url:  # Spares most globs two requests. The walk still prefers an existing name.
        return None
    metadata, denial = None, None
    try:
        metadata = None if url.endswith("/") else object_store.get_metadata(url)
    except FileNotFoundError:
        pass
    except PermissionError as error:  # It may be a directory, which only has to be listed.
        denial = error
    file = None
    if metadata is not None and metadata["type"] != "directory":
        file = Expansion(_to_matches([(url, metadata)]), None)
        if metadata["size"]:
            return file
    # Some writers mark a directory with an empty object of its name.
    try:
        directory = _match_directory(url)
    except PermissionError:
        if file and os.path.splitext(url)[1]:  # An empty shard, read without the right to list.
            return file
        raise
    if directory.matches:
        return directory
    if denial and not glob.has_magic(url):
        raise denial
    return file


def _match_directory(path: str) -> Expansion:
    return Expansion(list_files(path, lambda name, _: is_data_name(name.rpartition("/")[2])), "*")


def _to_matches(files: Iterable[tuple[str, Metadata]]) -> list[Match]:
    matches = {
        Match(os.path.abspath(path))
        if metadata is _NO_METADATA
        else Match(path, object_store.parse_metadata(path, metadata))
        for path, metadata in files
    }
    return sorted(matches, key=attrgetter("path"))


class _Walker:
    """Lists each directory once. A directory's path ends in a slash, or is empty for "./"."""

    def __init__(self, is_remote: bool) -> None:
        self._is_remote = is_remote
        self._directories: dict[str, _Directory] = {}

    def get_directory(self, path: str, prefix: str = "") -> _Directory:
        """Returns the entries of `path`, or at least those whose names start with `prefix`."""
        if (directory := self._directories.get(path)) is not None:
            return directory
        if not self._is_remote:
            return self._directories.setdefault(path, _scan_local_directory(path))
        directory = _Directory()
        for name, metadata in object_store.list_entries(path, prefix):
            if metadata is None:
                directory.subdirectories.add(name)
            elif name:  # The marker "a/" is listed inside a/ with an empty name.
                directory.files[name] = metadata
        return directory if prefix else self._directories.setdefault(path, directory)

    def walk(self, roots: list[str], is_included: Callable[[str], bool]) -> list[str]:
        """Returns `roots` and the directories under them that `is_included` accepts."""
        if roots and self._is_remote and store_clients.get_client_class(roots[0]).lists_recursively:
            self._map(self._load_tree, roots)
        visited, level = list[str](), roots
        while level:
            visited += level
            level = [
                f"{path}{name}/"
                for path, directory in zip(level, self._map(self.get_directory, level), strict=True)
                for name in directory.subdirectories
                if is_included(path + name)
                and (self._is_remote or not _is_link_to_ancestor(path + name))
            ]
        return list(dict.fromkeys(visited))

    def match_glob(self, pattern: str) -> Iterator[tuple[str, Metadata]]:
        """Yields the files that `glob.glob(pattern, recursive=True)` would find on a disk."""
        root = ""
        if self._is_remote:
            scheme, _, address = pattern.partition("://")
            authority, _, pattern = address.partition("/")
            root = f"{scheme}://{authority}/"
            if "*" in authority.rpartition("@")[2]:
                raise PipelineError(
                    f"{object_store.redact_url(root)} has a wildcard in its bucket or host. Give "
                    "a list of URLs, or braces such as {a,b}."
                )
        *parents, last = pattern.split("/")
        if last == "**":
            parents, last = [*parents, last], "*"
        paths = [root]
        for segment in parents:
            paths = self._match_directories(paths, segment)
        for path, directory in self._list_for_segment(paths, last):
            for name in _select_names(directory.files, last):
                metadata = directory.files[name]
                if name not in directory.subdirectories or metadata.get("size") != 0:  # A marker.
                    yield path + name, metadata

    def _match_directories(self, paths: list[str], segment: str) -> list[str]:
        if segment == "**":
            return self.walk(paths, lambda path: _is_visible(path.rpartition("/")[2], segment))
        if not glob.has_magic(segment):
            return [f"{path}{segment}/" for path in paths]
        return [
            f"{path}{name}/"
            for path, directory in self._list_for_segment(paths, segment)
            for name in _select_names(directory.subdirectories, segment)
        ]

    def _list_for_segment(self, paths: list[str], segment: str) -> Iterator[tuple[str, _Directory]]:
        prefix = re.split(r"[*?\[]", segment, maxsplit=1)[0]
        return zip(paths, self._map(lambda p: self.get_directory(p, prefix), paths), strict=True)

    def _load_tree(self, root: str) -> None:
        """One flat listing takes a request for each 1,000 objects, not one for each directory."""
        tree: defaultdict[str, _Directory] = defaultdict(_Directory, {root: _Directory()})
        for relative_path, metadata in object_store.list_entries(root, recursive=True):
            *parents, name = relative_path.split("/")
            path = root
            for parent in parents:
                tree[path].subdirectories.add(parent)
                path += f"{parent}/"
            directory = tree[path]
            if name and metadata is not None:
                directory.files[name] = metadata
        self._directories.update(tree)

    def _map[Result](self, function: Callable[[str], Result], paths: list[str]) -> list[Result]:
        if not self._is_remote or sum(path not in self._directories for path in paths) < 2:
            return list(map(function, paths))
        with ThreadPoolExecutor(store_clients.MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(function, paths))


def _is_visible(name: str, segment: str) -> bool:
    """A wildcard matches a hidden or internal name only if the segment starts as the name does."""
    return not (name.startswith(".") or name in _INTERNAL_DIRECTORIES) or segment[0] == name[0]


def _select_names(names: Iterable[str], segment: str) -> list[str]:
    if segment in (names := list(names)) and "*" not in segment:
        return [segment]
    return [name for name in fnmatch.filter(names, segment) if _is_visible(name, segment)]


def _scan_local_directory(path: str) -> _Directory:
    directory = _Directory()
    try:
        entries = list(os.scandir(path or "."))
    except FileNotFoundError, NotADirectoryError, ValueError:
        if os.path.islink(link := path.rstrip("/")) and not os.path.exists(link):
            raise FileNotFoundError(errno.ENOENT, "Broken symbolic link", link) from None
        return directory
    for entry in entries:
        # A broken link may stand for a volume that is not mounted, so walking into it must raise.
        may_be_directory = "." not in entry.name and entry.is_symlink()
        if entry.is_dir() or (may_be_directory and not os.path.exists(entry.path)):
            directory.subdirectories.add(entry.name)
        if not entry.is_dir():
            directory.files[entry.name] = _NO_METADATA
    return directory


def _is_link_to_ancestor(path: str) -> bool:
    """Following such a link would list the same files again without end."""
    if not os.path.islink(path) or not os.path.exists(path):
        return False
    ancestor = os.path.abspath(path)
    while ancestor != (ancestor := os.path.dirname(ancestor)):
        if os.path.samefile(ancestor, path):
            return True
    return False
