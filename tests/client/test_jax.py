"""Global arrays, on the four devices of one process."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from feedline import pipeline as fp
from feedline.client import Loader, PipelineError
from harness import take, to_comparable


def make_sharding(spec, shape=(4, 1), order=(0, 1, 2, 3), axis_type=AxisType.Auto):
    devices = np.array(jax.devices())[list(order)].reshape(shape)
    return NamedSharding(Mesh(devices, ("data", "model"), axis_types=(axis_type, axis_type)), spec)


@pytest.mark.parametrize(
    "arguments",
    [
        (P("data"),),
        (P("data"), (2, 2)),
        (P("data", "model"), (2, 2), (3, 1, 0, 2)),
        (P(("model", "data"), None, None), (2, 2)),
        (P(None, "data"),),
        (P(),),
    ],
)
def test_any_named_sharding_gives_the_numpy_batches(corpus, workers, arguments):
    sharding = make_sharding(*arguments)
    options = {"args": {"directory": str(corpus)}, "workers": workers, "batch_size": 8}
    with (
        Loader("text", **options) as numpy_loader,
        Loader("text", sharding=sharding, **options) as loader,
    ):
        batches = take(loader, 3)
        assert list(map(to_comparable, batches)) == list(map(to_comparable, take(numpy_loader, 3)))
        assert batches[0]["inputs"].sharding.is_equivalent_to(sharding, 2)
        for name, spec in loader.element_spec.items():
            leaf = batches[0][name]
            assert (leaf.shape, leaf.dtype, leaf.sharding) == (
                spec.shape,
                spec.dtype,
                spec.sharding,
            )


def test_dict_assigns_a_sharding_to_each_field(workers):
    sharding = {
        "id": make_sharding(P("model"), (2, 2)),
        "x": make_sharding(P(("data", "model")), (2, 2)),
    }
    options = {"args": {"count": 9}, "workers": workers, "batch_size": 6}
    with Loader("numbered", sharding=sharding, **options) as loader:
        batch = next(loader)
    assert np.asarray(batch["id"]).tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    assert {name: batch[name].sharding for name in sharding} == sharding
    with pytest.raises(TypeError, match="sharding of 'x' is None"):
        Loader("numbered", sharding={"id": sharding["id"]}, **options)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("batch_size", "physical_size"), [(1, None), (3, None), (4, 8), (4, None)])
def test_to_logical_under_jit(workers, axis_type, batch_size, physical_size):
    sharding = make_sharding(P("data"), axis_type=axis_type)
    options = {
        "physical_batch_size": physical_size,
        "pad_values": {"x": np.nan},
        "sharding": sharding,
    }
    with Loader(
        "numbered", args={"count": 9}, workers=workers, batch_size=batch_size, **options
    ) as loader:
        batch = next(loader)
    assert batch["x"].shape == (physical_size or 4, 4)
    with jax.set_mesh(sharding.mesh):
        inside_a_mesh = jax.jit(loader.to_logical)(batch)
    for logical in (jax.jit(loader.to_logical)(batch), loader.to_logical(batch), inside_a_mesh):
        assert np.asarray(logical["x"])[:, 0].tolist() == list(range(1, batch_size + 1))
        assert np.asarray(logical["valid"]).all()


@pytest.mark.parametrize(
    ("spec", "axis_type", "memory_kind", "expected_spec"),
    [
        (P("data", None, reduced={"model"}), AxisType.Explicit, "device", None),
        (P(None, None, reduced={"model"}), AxisType.Explicit, "device", None),
        (P("data", "model"), AxisType.Auto, "pinned_host", None),
        (P("data", None), AxisType.Auto, "unpinned_host", None),
        (P(P.UNCONSTRAINED, "model"), AxisType.Auto, "device", P(None, "model")),
    ],
    ids=str,
)
def test_reduced_axes_memory_kinds_and_unconstrained_dimensions(
    workers, spec, axis_type, memory_kind, expected_spec
):
    sharding = make_sharding(spec, (2, 2), axis_type=axis_type).with_memory_kind(memory_kind)
    options = {
        "args": {"count": 9},
        "batch_size": 3,
        "physical_batch_size": 4,
        "sharding": sharding,
    }
    with Loader("numbered", workers=workers, **options) as loader:
        batch = next(loader)
    assert batch["x"].sharding == sharding.update(spec=expected_spec or spec)
    eager, compiled = loader.to_logical(batch), jax.jit(loader.to_logical)(batch)
    for name, leaf in batch.items():
        assert leaf.sharding == loader.element_spec[name].sharding
        assert leaf.sharding.memory_kind == eager[name].sharding.memory_kind == memory_kind
        for logical in (eager[name], compiled[name]):
            assert np.asarray(logical).tolist() == np.asarray(leaf)[:3].tolist()
            assert jax.typeof(logical).sharding.spec.reduced == spec.reduced
    assert np.asarray(batch["id"]).tolist() == [1, 2, 3, 0]


def test_unsupported_shardings_are_rejected(workers):
    unreduced = make_sharding(P("data", unreduced={"model"}), (2, 2), axis_type=AxisType.Explicit)
    for message, sharding in {
        "not a partial sum": unreduced,
        "manual axes": make_sharding(P("data"), axis_type=AxisType.Manual),
        "abstract mesh": NamedSharding(unreduced.mesh.abstract_mesh, P("data")),
    }.items():
        with pytest.raises(ValueError, match=f"sharding of 'id' is .*{message}"):
            Loader("numbered", args={"count": 9}, workers=workers, batch_size=4, sharding=sharding)


def test_batches_can_be_donated(corpus, workers):
    options = {"args": {"directory": str(corpus)}, "workers": workers, "batch_size": 8}
    flip_bits = jax.jit(lambda batch: jax.tree.map(lambda x: x ^ True, batch), donate_argnums=0)
    with Loader("text", **options) as numpy_loader:
        expected = [
            to_comparable({name: leaf ^ True for name, leaf in batch.items()})
            for batch in take(numpy_loader, 4)
        ]
    with Loader("text", sharding=make_sharding(P("data")), **options) as loader:
        assert [to_comparable(flip_bits(next(loader))) for _ in range(4)] == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"meta": {"url": "a"}}], "'meta.url' holds text"),
        ([{"t": [1]}, {"t": [1, 2]}], "'t' is ragged"),
    ],
)
def test_error_names_a_text_or_ragged_field(workers, rows, message):
    with pytest.raises(PipelineError, match=message):
        Loader(
            "items", args={"rows": rows}, workers=workers, batch_size=4, sharding=make_sharding(P())
        )


def test_error_names_an_integer_that_overflows_int32(workers):
    args = {"rows": [{"id": 2**31 - 1}] * 20 + [{"id": 2**31}], "block_size": 20}
    with Loader(
        "items", args=args, workers=workers, batch_size=20, sharding=make_sharding(P())
    ) as loader:
        assert next(loader)["id"].tolist() == [2**31 - 1] * 20
        with pytest.raises(PipelineError, match=r"'id' holds 2147483648.*int32"):
            next(loader)
    with Loader("items", args=args, workers=workers, batch_size=21) as loader:
        assert next(loader)["id"][-1] == 2**31


def test_error_names_a_field_that_the_mesh_does_not_divide(workers):
    sharding, args = make_sharding(P(None, "data")), {"rows": [{"x": [1, 2, 3]}]}
    with pytest.raises(ValueError, match=r"'x' of shape \(4, 3\)"):
        Loader("items", args=args, workers=workers, batch_size=4, sharding=sharding)


def test_thread_local_enable_x64_preserves_64_bit_values():
    rows = fp.range(2**40, 2**40 + 4)
    with (
        jax.enable_x64(True),
        Loader(rows, batch_size=4, sharding=make_sharding(P("data"))) as loader,
    ):
        assert next(loader)["value"].tolist() == list(rows)


def test_batches_pass_a_transfer_guard(workers):
    options = {"args": {"count": 8}, "batch_size": 4, "sharding": make_sharding(P("data"))}
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        with Loader("numbered", workers=workers, **options) as loader:
            assert next(loader)["valid"].shape == (4,)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
