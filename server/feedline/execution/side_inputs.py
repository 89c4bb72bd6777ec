"""Side inputs: the files and environment variables that user code reads while it makes rows."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from feedline.common.hashing import digest_bytes
from feedline.core import digesting
from feedline.protocol.code import files
from feedline.protocol.code.bytecode import normalize_code
from feedline.protocol.code.values import ValueHasher

# A state lists this many side inputs by name, and one digest for the others.
_MAX_NAMED_INPUTS = 8

Kind = Literal["file", "listing", "module", "environment variable"]


class SideInput(NamedTuple):
    """One input that user code has read, and its version at that time."""

    kind: Kind
    name: str  # A path, a glob pattern or a variable's name, as the code gave it.
    label: str  # The same for machines that have the code in different directories.
    signature: str  # Cheap to compute. For a file, its size and modification time.
    digest: str = ""  # Of the contents. Empty where they were not read, as for a file per row.

    def is_current(self) -> bool:
        """Returns whether reading it now would give what was recorded."""
        if get_signature(self.kind, self.name) == self.signature:
            return True
        return bool(self.digest) and self.digest == hash_contents(self.kind, self.name)


def get_signature(kind: Kind, name: str) -> str | None:
    """Returns a value that changes with the input of that `kind` and `name`.

    The result is None for a device, a pipe or a directory.
    """
    if kind == "environment variable":
        value = os.environb.get(os.fsencode(name))
        return files.ABSENT if value is None else digest_bytes(value)
    if kind == "listing":
        prefix = os.path.dirname(name.partition("*")[0])
        paths = glob.glob(name, recursive=True)
        names = sorted(path.removeprefix(prefix) for path in paths if "__pycache__" not in path)
        return digesting.digest_data(names)
    return files.get_file_signature(name)


def hash_contents(kind: Kind, name: str) -> str:
    """Returns a digest of the input of that `kind` and `name`, or `files.ABSENT`."""
    if kind == "file":
        return files.hash_file(name)
    if kind != "module":
        return get_signature(kind, name) or files.ABSENT
    try:
        code = compile(Path(name).read_bytes(), name, "exec", dont_inherit=True)
    except OSError, SyntaxError:
        return files.ABSENT
    return ValueHasher((), None, False).hash(normalize_code(code))


def summarize_inputs(inputs: Iterable[SideInput]) -> dict[str, str]:
    """Returns a few named digests of `inputs`, which do not depend on their directories."""
    groups: dict[tuple[bool, str], set[str]] = {}
    for side_input in inputs:
        name = f"{side_input.kind} {os.path.basename(side_input.name)[:60]!r}"
        groups.setdefault((side_input.kind == "file", name), set()).add(side_input.digest)
    entries = [(name, sorted(digests)) for (_, name), digests in sorted(groups.items())]
    summary = {name: digesting.digest_data(value) for name, value in entries[:_MAX_NAMED_INPUTS]}
    if remaining := entries[_MAX_NAMED_INPUTS:]:
        summary["set of further files"] = digesting.digest_data(remaining)
    return summary
