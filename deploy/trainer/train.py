"""The trainer of job.yaml. It counts tokens where yours would take a training step."""

import itertools
import os

import jax
import prometheus_client
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from feedline.client import Loader

jax.distributed.initialize(
    os.environ["COORDINATOR"],
    num_processes=int(os.environ["HOSTS"]),
    process_id=int(os.environ["JOB_COMPLETION_INDEX"]),
    coordinator_bind_address=f"{os.environ['POD_IP']}:8476",
    cluster_detection_method="deactivate",
)
prometheus_client.start_http_server(9071, os.environ["POD_IP"])
sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))


@jax.jit
def count_tokens(batch):
    return (batch["targets_segmentation"] != 0).sum()


with Loader("train", workers=os.environ["WORKERS"], batch_size=32, sharding=sharding) as loader:
    token_count = sum(int(count_tokens(batch)) for batch in itertools.islice(loader, 100))
    print(f"{token_count} tokens in {loader.step} steps")
