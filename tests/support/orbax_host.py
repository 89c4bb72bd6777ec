"""One process of a trainer that saves or restores with Orbax. It prints its results as JSON."""

import json
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from feedline.client import Loader, StateError

port, process_index, process_count, batch_size, directory, corpus, *workers = sys.argv[1:]
jax.distributed.initialize(
    f"127.0.0.1:{port}",
    int(process_count),
    int(process_index),
    cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
)
mesh = Mesh(np.array(jax.devices()), ("data",))
row_sharding, replicated = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
model = jax.jit(lambda: jax.numpy.zeros(256, np.int32), out_shardings=row_sharding)()
train_step = jax.jit(
    lambda sums, inputs: (sums + inputs.sum(0), inputs), out_shardings=(row_sharding, replicated)
)
results = {"rows": []}

options = {"args": {"directory": corpus}, "batch_size": int(batch_size), "sharding": row_sharding}
with (
    Loader("text", workers=workers, **options) as loader,
    ocp.CheckpointManager(directory) as manager,
):
    if manager.latest_step() is not None:
        restore_args = ocp.args.Composite(
            model=ocp.args.StandardRestore({"sums": model}), data=ocp.args.JsonRestore()
        )
        restored = manager.restore(manager.latest_step(), args=restore_args)
        model = restored.model["sums"]
        loader.set_state(restored.data)
    loader.check_hosts_agree()
    for _ in range(3):
        model, inputs = train_step(model, next(loader)["inputs"])
        results["rows"] += np.asarray(inputs).tolist()
    manager.save(
        loader.step,
        args=ocp.args.Composite(
            model=ocp.args.StandardSave({"sums": model}), data=ocp.args.JsonSave(loader.get_state())
        ),
    )
    results["model"] = np.asarray(
        jax.jit(lambda sums: sums, out_shardings=replicated)(model)
    ).tolist()
    loader.skip(int(process_index == "1"))
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        loader.check_hosts_agree()
    except StateError as error:
        results["disagreement"] = str(error)
    jax.config.update("jax_transfer_guard", "allow")
print(json.dumps(results))
