"""Runs a trainer as several jax.distributed hosts on this machine's CPU.

Usage: python hosts.py COUNT SCRIPT [ARGUMENT ...]
"""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def initialize_distributed():
    """Joins the other hosts, if any. Returns the batch sharding and the replicated sharding."""
    # On a TPU pod or under Slurm, call jax.distributed.initialize() with no arguments instead.
    if "COORDINATOR" in os.environ:
        jax.distributed.initialize(
            os.environ["COORDINATOR"],
            num_processes=int(os.environ["HOSTS"]),
            process_id=int(os.environ["HOST_INDEX"]),
            coordinator_bind_address=os.environ["COORDINATOR"],
            cluster_detection_method="deactivate",
        )
    mesh = Mesh(jax.devices(), ("data",))
    return NamedSharding(mesh, P("data")), NamedSharding(mesh, P())


def log_metrics(**values):
    """Prints `values` as one line of JSON, on host 0 only."""
    if jax.process_index() == 0:
        print(json.dumps(values), flush=True)


@contextmanager
def launch_hosts(host_count, arguments, **popen_options):
    """Runs Python with `arguments` as `host_count` hosts, and yields their processes.

    `popen_options` go to `subprocess.Popen`. Processes that still run on exit are killed.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "COORDINATOR": address,
        "HOSTS": str(host_count),
    }
    command = [sys.executable, *arguments]
    processes = [
        subprocess.Popen(command, env=environment | {"HOST_INDEX": str(index)}, **popen_options)
        for index in range(host_count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()


def main(host_count, arguments):
    with ThreadPoolExecutor(host_count) as pool, launch_hosts(host_count, arguments) as processes:
        for future in as_completed([pool.submit(process.wait) for process in processes]):
            if future.result():  # The others would wait for it in their next collective.
                sys.exit(f"A host exited with status {future.result()}.")


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    main(int(sys.argv[1]), sys.argv[2:])
