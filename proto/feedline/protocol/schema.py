"""The fields of a row, and the stored arrays (slots) that each is rebuilt from."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import numpy as np

from feedline.protocol.columns import Array, PackedKind, Ragged

Path = tuple[str | int, ...]  # A string is a key in a dict, an integer an index in a tuple.
Slot = Array | Ragged
SlotKind = Literal["dense", "ragged", "segment_lengths"]

VALID = "valid"


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One leaf of a row.

    A `dense` field is one slot of shape [rows, *shape]. A `ragged` one is a Ragged slot whose
    values have shape [length, *shape]. An `object` (text, bytes, None, nested lists) is a Ragged
    slot of encoded bytes. The other kinds are expanded from a slot of segment lengths, and
    `targets` also from a slot of tokens.

    Attributes:
        path: The keys and tuple indices that lead from the row to the leaf.
        kind: How the leaf is rebuilt from its slots.
        dtype: A NumPy dtype's name. For the kind `object`, one of "str", "bytes" and "object".
        shape: The shape of a row, without the ragged axis.
        slots: Indices into a block's list of slots. Fields may share a slot.
        pad_id: For the kind `targets`, the target of each segment's last token.
    """

    path: Path
    kind: Literal["dense", "ragged", "object"] | PackedKind
    dtype: str
    shape: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()
    pad_id: int = 0

    def __post_init__(self) -> None:
        if self.kind != "object":
            parse_dtype(self.dtype)  # Registers the name with NumPy, if it is an ML dtype.

    @property
    def name(self) -> str:
        """The dotted path."""
        return format_path(self.path)

    @property
    def is_array(self) -> bool:
        """Whether all rows have one shape."""
        return self.kind not in ("ragged", "object")

    @property
    def slot_kinds(self) -> tuple[SlotKind, ...]:
        """What each of `slots` holds."""
        if not self.is_array:
            return ("ragged",)
        if self.kind == "dense":
            return ("dense",)
        return ("segment_lengths", "dense") if self.kind == "targets" else ("segment_lengths",)

    def describe(self) -> str:
        """Returns the type for error messages, such as "int32[?, 3]"."""
        if self.kind == "object":
            return "text or objects"
        shape = self.shape if self.is_array else ("?", *self.shape)
        return f"{self.dtype}[{', '.join(map(str, shape))}]" if shape else self.dtype


Schema = tuple[Field, ...]


def format_path(path: Path) -> str:
    """Returns the components of `path`, joined with dots."""
    return ".".join(map(str, path))


def parse_dtype(name: str) -> np.dtype[Any]:
    """Returns the dtype called `name`, such as bfloat16. Raises TypeError if there is none."""
    try:
        return np.dtype(name)
    except TypeError:
        # It registers bfloat16 and the 8-bit floats. Its import is slow, so it is deferred.
        import ml_dtypes  # noqa: F401

        return np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Returns whether `dtype` is a floating-point type, including those of `ml_dtypes`."""
    return "float" in dtype.name


def nest_leaves(leaves: Iterable[tuple[Path, Any]]) -> Any:
    """Returns the nested dicts and tuples that hold each of `leaves` under its path."""
    children: dict[str | int, list[tuple[Path, Any]]] = {}
    for path, leaf in leaves:
        if not path:
            return leaf
        children.setdefault(path[0], []).append((path[1:], leaf))
    if children and isinstance(next(iter(children)), int):
        return tuple(nest_leaves(children[index]) for index in range(len(children)))
    return {name: nest_leaves(child) for name, child in children.items()}
