"""The marker that `cache()` leaves in a chain."""

import os
from dataclasses import dataclass, replace

from feedline.common.validation import validate_integer
from feedline.core.interfaces import BlockContext, Operator, Requirements
from feedline.core.table import Table
from feedline.operators.loss_masks import list_mask_names


@dataclass(frozen=True)
class Cache(Operator):
    """A marker that the compiler removes, so that it changes neither seeds nor the fingerprint."""

    name = "cache"
    stored_names = ("directory", "max_bytes", "mode")
    directory: str
    max_bytes: int
    mode: int  # The permissions of the directory, if it must be created.

    @classmethod
    def create(cls, directory: str | os.PathLike[str] | None, max_bytes: int) -> Cache:
        """Returns the marker for at most `max_bytes` in `directory`, by default the user's cache.

        Raises:
            ValueError: `directory` is a URL, or `max_bytes` is not positive.
        """
        cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        path = os.path.join(cache_home, "feedline") if directory is None else os.fspath(directory)
        if "://" in path:
            raise ValueError(
                f"cache's directory must be on a local or shared file system, not {path!r}. "
                "Give it a disk or an NFS mount."
            )
        # Entries hold the data, which other users of the machine may not be authorized to read.
        mode = 0o700 if directory is None else 0o777
        return cls(path, validate_integer("max_bytes", max_bytes, 1), mode)

    def apply(self, table: Table, context: BlockContext) -> Table:
        raise AssertionError("the compiler did not remove the Cache marker")

    def get_requirements(self, downstream: Requirements) -> Requirements:
        # Pipelines with the same `fields` share entries, whether or not they use the masks.
        return replace(downstream, optional_fields=list_mask_names(downstream.fields or ()))
