"""Decodes tf.train.Example records as the features.json of a TFDS data set describes them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.interfaces import Requirements
from feedline.core.table import Column, as_ragged, take_rows
from feedline.protocol.columns import Array, Ragged, get_row_lengths
from feedline.protocol.errors import PipelineError
from feedline.protocol.schema import is_float, nest_leaves
from feedline.sources.tf_formats.example import ExampleDecoder, Feature, RejectCallback

_MAX_TENSOR_BYTES, _INFLATE_STEP_BYTES = 256 << 20, 16 << 20


class TfdsFeature(NamedTuple):
    """A leaf of the feature tree. The values of its first four fields enter fingerprints."""

    path: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...] = ()  # With -1 for a length that varies.
    encoding: str = "none"
    unsupported_reason: str = ""  # Describes the feature if it cannot be read.

    @property
    def name(self) -> str:
        """The feature's key in a tf.train.Example."""
        return "/".join(self.path)

    def to_example_feature(self) -> Feature:
        """Returns the stored feature. Raises PipelineError if it cannot be read."""
        if self.unsupported_reason or self.shape.count(-1) > 1:
            reason = self.unsupported_reason or "of several varying lengths"
            raise PipelineError(
                f"read_tfds cannot read feature {self.name!r}, which is {reason}. Name the "
                "features that you need with select, or use tfds.load in from_tf_data."
            )
        if self.dtype == "string" or self.encoding != "none":
            return Feature(self.name, bytes, self.encoding == "none" and bool(self.shape))
        return Feature(
            self.name, float if is_float(np.dtype(self.dtype)) else int, bool(self.shape)
        )


def iterate_leaves(spec: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[TfdsFeature]:
    """Yields the leaves of `spec`, the subtree of features.json at `path`.

    Raises:
        ValueError, LookupError, TypeError, AttributeError: `spec` is malformed.
    """
    if "content" in spec:  # As TFDS wrote it before 4.5.
        kind, content = spec["type"].rpartition(".")[2], spec["content"]
        kind = kind[0].lower() + kind[1:]
        content = {"features": content} if kind == "featuresDict" else content
    else:
        if not (children := [item for item in spec.items() if isinstance(item[1], dict)]):
            raise ValueError(f"the feature at {'/'.join(path)!r} has no type")
        kind, content = children[0]
    if kind == "featuresDict":
        for name, child in sorted(content["features"].items()):
            yield from iterate_leaves(child, (*path, name))
    elif kind == "sequence":
        length = int(content.get("length") or -1)
        for leaf in iterate_leaves(content["feature"], path):
            is_nested = (
                -1 in leaf.shape
                or leaf.encoding != "none"
                or (leaf.dtype == "string" and leaf.shape)
            )
            reason = leaf.unsupported_reason or ("a sequence of sequences" if is_nested else "")
            yield leaf._replace(shape=(length, *leaf.shape), unsupported_reason=reason)
    elif kind == "translationVariableLanguages" or content.get("variableLanguagesPerExample"):
        yield from (
            TfdsFeature((*path, name), "string", (-1,)) for name in ("language", "translation")
        )
    elif kind == "translation":
        yield from (TfdsFeature((*path, name), "string") for name in sorted(content["languages"]))
    elif kind in ("text", "image", "labeledImage"):
        yield TfdsFeature(path, "string")
    elif kind == "classLabel":
        yield TfdsFeature(path, "int64")
    elif kind in ("boundingBox", "bBoxFeature"):
        yield TfdsFeature(path, "float32", (4,))
    elif kind in ("tensor", "audio") and not (content.get("optional") or content.get("lazyDecode")):
        shape = content.get("shape", ())
        sizes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
        sizes = tuple(-1 if size is None else int(size) for size in sizes)
        dtype = "string" if content["dtype"] in ("str", "str_", "object") else content["dtype"]
        # Audio spells its encoding in upper case.
        leaf = TfdsFeature(path, dtype, sizes, (content.get("encoding") or "none").lower())
        if dtype == "string" and len(sizes) > 1:
            leaf = leaf._replace(unsupported_reason="text of several dimensions")
        yield leaf
    else:
        yield TfdsFeature(path, "", unsupported_reason=f"of the kind {kind} ({content})")


@dataclass(frozen=True)
class TfdsDecoder(ExampleDecoder):
    """Restores the nesting, dtypes and shapes that `leaves` describe."""

    leaves: tuple[TfdsFeature, ...] = ()

    def get_arguments(self) -> Any:
        return [leaf[:4] for leaf in self.leaves]

    def select_features(self, requirements: Requirements) -> ExampleDecoder:
        names = requirements.fields | requirements.optional_fields if requirements.fields else ()
        selected = [leaf for leaf in self.leaves if leaf.path[0] in names]
        selected = selected or list(self.leaves)
        return TfdsDecoder(
            features=tuple(leaf.to_example_feature() for leaf in selected), leaves=tuple(selected)
        )

    def decode(
        self, records: Sequence[bytes], reject: RejectCallback
    ) -> tuple[Column, Sequence[int]]:
        columns, indices = super().decode(records, reject)
        assert isinstance(columns, dict)
        with suppress(ValueError, zlib.error):
            return self._shape_features(columns), indices
        valid_rows = []
        for row, record_index in enumerate(indices):
            for leaf in self.leaves:
                try:
                    _shape_column(leaf, take_rows(columns[leaf.name], np.array([row])))
                except (ValueError, zlib.error) as error:
                    reject(record_index, f"{leaf.name!r} does not fit features.json: {error}")
                    break
            else:
                valid_rows.append(row)
        columns = {
            name: take_rows(column, np.array(valid_rows, np.int64))
            for name, column in columns.items()
        }
        return self._shape_features(columns), [indices[row] for row in valid_rows]

    def _shape_features(self, columns: dict[str, Column]) -> Column:
        return nest_leaves(
            (leaf.path, _shape_column(leaf, columns[leaf.name])) for leaf in self.leaves
        )


def _cast_values(values: Array, dtype: str) -> Array:
    """TFDS stores every integer type as int64, and uint64 as the same bits."""
    cast = values.astype(dtype, copy=False)
    if values.dtype.kind == "i" and cast.itemsize < values.itemsize and (cast != values).any():
        raise ValueError(f"it has the value {values[cast != values][0]}, which is not {dtype}")
    return cast


def _shape_column(leaf: TfdsFeature, column: Any) -> Column:
    if leaf.dtype == "string" or not len(column):
        return column
    if leaf.encoding != "none":
        contents = map(_inflate_tensor, column) if leaf.encoding == "zlib" else column
        column = Ragged.from_rows([np.frombuffer(data, leaf.dtype) for data in contents])
    if (lengths := get_row_lengths(column)) is None:
        return _cast_values(column, leaf.dtype)
    ragged = as_ragged(column, leaf.name)
    values = _cast_values(ragged.values, leaf.dtype)
    size = abs(math.prod(leaf.shape))
    is_mismatched = lengths % max(size, 1) if -1 in leaf.shape else lengths != size
    if is_mismatched.any():
        raise ValueError(
            f"it has {lengths[is_mismatched > 0][0]} values for the shape {leaf.shape}"
        )
    if -1 not in leaf.shape:
        return values.reshape(len(column), *leaf.shape)
    if leaf.shape[0] == -1:
        return Ragged(ragged.offsets // size, values.reshape(leaf.shape))
    return [row.reshape(leaf.shape) for row in Ragged(ragged.offsets, values).to_rows()]


def _inflate_tensor(data: bytes) -> bytes:
    inflater, parts = zlib.decompressobj(), list[bytes]()
    while not inflater.eof:
        parts.append(inflater.decompress(inflater.unconsumed_tail or data, _INFLATE_STEP_BYTES))
        data = b""
        if sum(map(len, parts)) > _MAX_TENSOR_BYTES or not (parts[-1] or inflater.eof):
            parts.clear()  # The error's traceback would keep them.
            raise ValueError(f"it is truncated, or larger than {_MAX_TENSOR_BYTES} bytes")
    return b"".join(parts)
