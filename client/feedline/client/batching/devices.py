"""Computes each process's rows, and builds their global `jax.Array`s."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from feedline.client.batching.builder import DISPATCH, BatchBuilder, resolve_by_path
from feedline.client.batching.layout import Feeds
from feedline.common.hashing import Indices
from feedline.protocol.columns import Array
from feedline.protocol.errors import PipelineError
from feedline.protocol.schema import VALID, Field, Path, Schema, format_path


def get_device_schema(schema: Schema, has_width: bool) -> Schema:
    """Returns `schema` with the dtypes that JAX will use.

    Args:
        schema: The fields of a row.
        has_width: Whether ragged fields are padded to a width.

    Raises:
        PipelineError: A field cannot be a `jax.Array`.
    """
    for field in schema:
        if field.kind == "object" or np.dtype(field.dtype).kind in "mM":
            raise PipelineError(
                f"Field {field.name!r} holds {field.describe()}, which a jax.Array cannot. "
                "Tokenize it, drop it with select, or leave out sharding to get NumPy batches."
            )
        if not (field.is_array or has_width):
            raise PipelineError(
                f"Field {field.name!r} is ragged ({field.describe()}), which a jax.Array cannot "
                "be. Give its rows one length with pack, pad or bucket, or drop it with select."
            )
    return tuple(map(_canonicalize_field, schema))


def _canonicalize_field(field: Field) -> Field:
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(field.dtype))
    return msgspec.structs.replace(field, dtype=dtype.name)


class Shardings:
    """The sharding of each leaf.

    Args:
        option: The Loader's `sharding`: one for all leaves, or a nested dict by field.
        schema: The fields of a row.

    Raises:
        TypeError: A field has no sharding.
        ValueError: A key matches no field, or a sharding cannot hold a batch.
    """

    def __init__(self, option: Sharding | Mapping[str, Any], schema: Schema) -> None:
        paths = [field.path for field in schema]
        if isinstance(option, Mapping):
            # An empty stream has no fields, and any of the shardings is usable for "valid".
            by_path = (
                resolve_by_path("sharding", option, [*paths, (VALID,), (DISPATCH,)])
                if paths
                else {}
            )
            first = by_path.get(paths[0]) if paths else next(iter(jax.tree.leaves(option)), None)
        else:
            by_path, first = dict.fromkeys(paths, option), option
        for path, sharding in {**dict.fromkeys(paths), **by_path, (): first}.items():
            _validate_sharding(format_path(path) or VALID, sharding)
        self._by_path: dict[Path, Any] = {(VALID,): _truncate_sharding(first, 1), **by_path}
        self._by_path.setdefault((DISPATCH,), self._by_path[VALID,])

    def get_sharding(self, path: Path, rank: int) -> Sharding:
        """Returns the sharding of the leaf at `path`, truncated to `rank` dimensions."""
        return _truncate_sharding(self._by_path[path], rank)

    def compute_feeds(self) -> Feeds:
        """Returns one feed per process. Its shards follow from the sharding, not from its index."""
        row_shardings = {self.get_sharding(path, 1) for path in self._by_path}
        shard_count = math.lcm(*map(_count_batch_shards, row_shardings))
        shards_by_feed: dict[int, set[int]] = defaultdict(set)
        valid_sharding: Any = self.get_sharding((VALID,), 1)
        for device, (shard_range,) in valid_sharding.devices_indices_map((shard_count,)).items():
            shards_by_feed[device.process_index].update(range(shard_count)[shard_range])
        local_shards = {
            shard
            for sharding in row_shardings
            for index in sharding.addressable_devices_indices_map((shard_count,)).values()
            for shard in range(shard_count)[index[0] if index else slice(None)]
        }
        return Feeds(
            shard_count,
            {feed: sorted(shards) for feed, shards in shards_by_feed.items()},
            sorted(local_shards),
        )


def _validate_sharding(field_name: str, sharding: Any) -> None:
    """Raises unless `sharding` says which part of a batch each device holds."""
    subject = f"The sharding of {field_name!r} is {sharding!r}"
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"{subject}. Give a jax.sharding.NamedSharding, or a dict with one for each field."
        )
    if not isinstance(sharding, NamedSharding):
        return
    if not isinstance(sharding.mesh, Mesh):
        raise ValueError(
            f"{subject}, whose abstract mesh has no devices. Use a mesh from jax.make_mesh."
        )
    if AxisType.Manual in sharding.mesh.axis_types:
        raise ValueError(
            f"{subject}, whose mesh has manual axes, which exist only inside shard_map. Use the "
            "mesh that shard_map is given."
        )
    if sharding.spec.unreduced:
        raise ValueError(
            f"{subject}, but a batch is not a partial sum. Remove unreduced= from the "
            "PartitionSpec to replicate the batch over those axes."
        )


def _get_partitions(spec: PartitionSpec) -> tuple[Any, ...]:
    return tuple(spec.update(reduced=frozenset()))  # A spec with reduced axes is not iterable.


def _replace_partitions(sharding: NamedSharding, partitions: tuple[Any, ...]) -> NamedSharding:
    return sharding.update(spec=sharding.spec.update(partitions=partitions))


def _truncate_sharding(sharding: Any, rank: int) -> Sharding:
    if not isinstance(sharding, NamedSharding):
        return sharding
    # UNCONSTRAINED leaves the choice to a compiler, and an array needs a definite one.
    partitions = _get_partitions(sharding.spec)[:rank]
    return _replace_partitions(
        sharding,
        tuple(None if axes is PartitionSpec.UNCONSTRAINED else axes for axes in partitions),
    )


def _count_batch_shards(sharding: Sharding) -> int:
    device_count = sharding.num_devices
    return device_count // sharding.shard_shape((device_count,))[0]


class DeviceTransfer:
    """Turns this host's leaves of batches of one shape into global arrays.

    Args:
        shardings: The sharding of each leaf.
        builder: The builder of those batches.

    Raises:
        ValueError: A leaf's shape is not divisible by its sharding.
    """

    def __init__(self, shardings: Shardings, builder: BatchBuilder) -> None:
        layout = builder.layout
        self.specs = []
        for path, row in builder.row_specs.items():
            shape = (layout.physical_size, *row.shape)
            sharding = shardings.get_sharding(path, len(shape))
            try:
                sharding.shard_shape(shape)
            except ValueError as error:
                raise ValueError(
                    f"Field {format_path(path)!r} of shape {shape} does not fit its sharding: "
                    f"{error}"
                ) from None
            self.specs.append(jax.ShapeDtypeStruct(shape, row.dtype, sharding=sharding))
        self._host_indices = {
            row: host_index for host_index, row in enumerate(layout.host_rows.tolist())
        }

    def put_on_devices(self, leaves: Sequence[Array]) -> list[jax.Array]:
        """Starts the transfer of `leaves`, and returns their global arrays.

        Hosts do not communicate. The caller must not modify `leaves` afterwards.
        """
        # The leaves have their final types. This thread may lack the caller's enable_x64, and would
        # then narrow them to 32 bits. A trainer's transfer guard is meant for implicit transfers.
        with jax.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
            return [
                jax.make_array_from_callback(
                    spec.shape,
                    spec.sharding,
                    self._make_shard_callback(leaf, spec.shape),
                    spec.dtype,
                )
                for spec, leaf in zip(self.specs, leaves, strict=True)
            ]

    def _make_shard_callback(self, leaf: Array, shape: tuple[int, ...]) -> Callable[[Any], Array]:
        def get_shard(index: tuple[slice, ...]) -> Array:
            start, stop, _ = index[0].indices(shape[0])
            host_index = self._host_indices[start]
            return leaf[(slice(host_index, host_index + stop - start), *index[1:])]

        return get_shard


def gather_rows(leaf: Any, rows: Indices) -> Any:
    """Returns `rows` of the array `leaf`: in its memory kind, or under jit in device memory."""
    # JAX can index only arrays that are in device memory.
    if isinstance(leaf, jax.core.Tracer):
        if jax.typeof(leaf).memory_space != jax.memory.Space.Device:
            leaf = jax.device_put(leaf, jax.memory.Space.Device)
        return _gather_on_device(leaf, rows)
    gathered = _gather_on_device(_move_to_memory(leaf, "device"), rows)
    return _move_to_memory(gathered, leaf.sharding.memory_kind)


def _move_to_memory(array: jax.Array, memory_kind: str) -> jax.Array:
    if array.sharding.memory_kind == memory_kind:
        return array
    return jax.device_put(array, array.sharding.with_memory_kind(memory_kind))


def _gather_on_device(leaf: Any, rows: Indices) -> Any:
    sharding = jax.typeof(leaf).sharding
    partitions = _get_partitions(sharding.spec)
    if partitions[0] is None and not sharding.spec.reduced:
        return leaf[rows]
    # The result's sharding cannot be inferred. It keeps the batch axes if the rows divide evenly.
    if len(rows) % _count_batch_shards(_truncate_sharding(sharding, 1)):
        sharding = _replace_partitions(sharding, (None, *partitions[1:]))
    if not isinstance(leaf, jax.core.Tracer):
        sharding = NamedSharding(leaf.sharding.mesh, sharding.spec)
    return leaf.at[rows].get(out_sharding=sharding)
