"""One process of a jax.distributed trainer. It writes its results as JSON."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from feedline.client import Loader
from harness import take, to_python

port, process_index, process_count, report_path, corpus, *workers = sys.argv[1:]
process_count = int(process_count)
jax.distributed.initialize(
    f"127.0.0.1:{port}",
    process_count,
    int(process_index),
    cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
)
devices = np.array(jax.devices())  # Two in each process.


def read_batches(name, args, layout, spec, step_count=None, **options):
    mesh = Mesh(layout, ("data", "model"))
    sharding = NamedSharding(mesh, spec)
    with Loader(name, args=args, workers=workers, sharding=sharding, **options) as loader:
        to_logical = jax.jit(loader.to_logical, out_shardings=NamedSharding(mesh, P()))
        batches = [
            to_python(jax.device_get(to_logical(batch))) for batch in take(loader, step_count)
        ]
        return {
            "batches": batches,
            "state": loader.get_state(),
            "fetched": loader.stats().fetched_rows,
        }


data_parallel_devices = devices.reshape(-1, 1)
layouts = {
    "data": (data_parallel_devices, P("data")),
    "model across hosts": (devices.reshape(-1, 2).T, P("data")),
    "permuted": (np.roll(devices[::-1], 1).reshape(-1, 1), P("data")),
    "sequence": (devices.reshape(2, -1), P("data", "model")),
}
results = {}
for name, layout in layouts.items():
    results[f"text, {name}"] = read_batches(
        "text", {"directory": corpus}, *layout, step_count=4, batch_size=8
    )
    results[f"rows, {name}"] = read_batches("numbered", {"count": 32}, *layout, batch_size=8)
for record_count in (0, 1, 3):
    results[f"eval, {record_count}"] = read_batches(
        "numbered", {"count": record_count}, *layouts["data"], batch_size=2
    )
results["feeds"] = read_batches(
    "numbered",
    {"count": 5},
    *layouts["permuted"],
    batch_size=2,
    logical_feed_indices=[process_count - 1, 0],
)
first_process = NamedSharding(Mesh(devices[:2], ("data",)), P("data"))
options = {"args": {"count": 8}, "workers": workers, "batch_size": 4, "sharding": first_process}
with Loader("numbered", **options) as loader:
    results["partial mesh"] = [
        [shard.data.tolist() for shard in batch["id"].addressable_shards] for batch in loader
    ]
Path(report_path).write_text(json.dumps(results))
