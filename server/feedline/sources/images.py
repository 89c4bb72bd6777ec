"""Directories of image files, with a subdirectory for each class."""

import os
from dataclasses import dataclass

import numpy as np

from feedline.common.hashing import Indices
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Requirements
from feedline.core.table import Column
from feedline.protocol.errors import PipelineError
from feedline.sources.base.random_access import RandomAccessSource, Records
from feedline.storage import files, listing, object_store, sidecars

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
# Opening every file of a million would take minutes, so the fingerprint samples this many.
_SAMPLED_FILE_COUNT = 64
_MAX_IMAGE_BYTES = 256 << 20


@dataclass(frozen=True)
class ImageDirectory(RandomAccessSource):
    """The arguments of `read_images`."""

    directory: str
    classes: tuple[str, ...] | None

    def describe(self) -> str:
        return files.describe_call("read_images", (self.directory,))

    def open_records(self, requirements: Requirements) -> Records:
        if object_store.is_url(self.directory):
            root = self.directory.rstrip("/") + "/"
        else:
            root = os.path.join(os.path.abspath(os.path.expanduser(self.directory)), "")
            os.stat(root)  # Names a missing directory, which would otherwise look empty.
        matches = listing.list_files(root, self._is_included)
        names = [match.path[len(root) :] for match in matches]
        if not names:
            scope = "" if self.classes is None else " in the directories that classes= names"
            raise PipelineError(
                f"{self.describe()} found no file that ends in {', '.join(_SUFFIXES)}{scope}. "
                "Give it the directory that holds a subdirectory for each class."
            )
        reads_content = requirements.fields is None or "image" in requirements.fields
        stats = [match.stat or _stat_local_file(match.path) for match in matches]
        return _ImageRecords(root, names, stats, self._compute_labels(names), reads_content)

    def _is_included(self, relative_path: str, is_directory: bool) -> bool:
        parent, _, name = relative_path.rpartition("/")
        if self.classes is not None and not parent:
            return is_directory and name in self.classes
        if is_directory:
            return listing.is_data_name(name)
        # Cameras start a name with an underscore to mark Adobe RGB, as in _DSC0002.JPG.
        return name.lower().endswith(_SUFFIXES) and not name.startswith(".")

    def _compute_labels(self, names: list[str]) -> Indices | None:
        directories = [name.partition("/")[0] for name in names if "/" in name]
        if not directories:
            return None
        if len(directories) < len(names):
            unlabeled = next(name for name in names if "/" not in name)
            raise PipelineError(
                f"{self.describe()} cannot label {unlabeled!r}, which is not in a class directory. "
                "Move it into one, or name the directories to read with classes=."
            )
        labels = {name: index for index, name in enumerate(self.classes or sorted({*directories}))}
        return np.array([labels[directory] for directory in directories], np.int32)


def _stat_local_file(path: str) -> object_store.Stat:
    stat = os.stat(path)
    return object_store.Stat(stat.st_size, "", str(stat.st_mtime_ns))


class _ImageRecords(Records):
    """Arrays rather than an object a file, as every compute process holds the whole list."""

    def __init__(
        self,
        root: str,
        names: list[str],
        stats: list[object_store.Stat],
        labels: Indices | None,
        reads_content: bool,
    ) -> None:
        self._root, self._labels, self._reads_content = root, labels, reads_content
        self._names = np.array(list(map(os.fsencode, names)))
        self._sizes = np.array([stat.size for stat in stats], np.int64)
        self._modified = np.array([stat.modified.encode() for stat in stats])
        self._tags = np.array([stat.tag.encode() for stat in stats])
        if self._sizes.max() > _MAX_IMAGE_BYTES:
            raise PipelineError(
                f"{self._get_file(int(self._sizes.argmax()))} has {self._sizes.max()} bytes, and "
                f"the limit for an image is {_MAX_IMAGE_BYTES}. Remove it or make it smaller."
            )
        samples = [stat.tag for stat in stats]
        if not object_store.is_url(root):
            sampled_names = names[:: len(names) // _SAMPLED_FILE_COUNT + 1]
            samples = [
                file.sample
                for file in files.find_files(tuple(root + name for name in sampled_names))
            ]
        self._digest = digesting.digest_data([self._names, self._sizes, labels, samples])
        self.mtime_digest = digesting.digest_data([root, self._modified])

    def __len__(self) -> int:
        return len(self._names)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        image_files = list(map(self._get_file, indices.tolist()))
        columns: dict[str, Column] = {}
        if self._reads_content:
            columns["image"] = files.map_concurrently(
                _read_content, image_files, object_store.is_url(self._root)
            )
        if self._labels is not None:
            columns["label"] = self._labels[indices]
        # The index replaces the name in a batch of device arrays, which cannot hold text.
        return {**columns, "index": indices.astype(np.int32)}

    def compute_digest(self) -> str:
        return self._digest

    def estimate_record_bytes(self) -> int:
        return int(self._sizes.mean())

    def locate_record(self, index: int, context: BlockContext) -> str:
        return self._get_file(index).name

    def _get_file(self, index: int) -> files.File:
        name, modified = os.fsdecode(self._names[index]), self._modified[index].decode()
        size, tag = int(self._sizes[index]), self._tags[index].decode()
        return files.File(self._root + name, name, size, tag, modified)


def _read_content(file: files.File) -> bytes:
    with file.open((0, file.size)) as stream:
        content = stream.read(file.size)
    sidecars.refuse_lfs_pointer(file.path, content)
    return content
