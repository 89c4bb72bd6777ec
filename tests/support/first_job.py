"""A new user's first script, with no main guard. It prints Feedline's import path.

python first_job.py WORKER_ADDRESS, in the directory of the README's pipelines.py and its data
"""

import itertools
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pipelines
from feedline import client

print("started")  # A child process that reran this script would print this twice.
sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), P("data"))
options = {"batch_size": 8, "sharding": sharding}
expected = np.stack([row["inputs"] for row in itertools.islice(pipelines.train(64), 16)])

with client.Loader("train", args={"length": 64}, workers=sys.argv[1], **options) as loader:
    batch, state = next(loader), loader.get_state()
assert len(batch["inputs"].addressable_shards) == jax.device_count() > 1
assert (batch["inputs"] == expected[:8]).all()

with client.Loader(pipelines.train(64), **options) as loader:
    loader.set_state(state)
    assert (next(loader)["inputs"] == expected[8:]).all()


def sum_inputs(row):
    return {"total": row["inputs"].sum()}


with client.Loader(pipelines.train(64).map(sum_inputs), **options) as loader:
    assert (next(loader)["total"] == expected[:8].sum(axis=1)).all()
print(client.__file__)
