"""tf.data service: a dispatcher and a worker, each in its own process, over loopback TCP.

On two cores, one worker that uses both is faster than two, and compression costs 40% on ids.
"""

import contextlib

import tensorflow as tf

from benchmarks import processes

SERVER_MODULE = "benchmarks.systems.tfdata_server"


@contextlib.contextmanager
def start_service(remote: bool, sharding: str = "OFF"):
    """Yields a function that distributes a dataset by `sharding` if `remote`, else returns it."""
    if not remote:
        yield lambda dataset: dataset
        return
    port, service = str(processes.find_free_port()), tf.data.experimental.service
    distribute = service.distribute(
        service.ShardingPolicy[sharding], f"grpc://127.0.0.1:{port}", compression=None
    )
    with processes.run_servers(
        [SERVER_MODULE, "dispatcher", port], [SERVER_MODULE, "worker", port]
    ):
        yield lambda dataset: dataset.prefetch(tf.data.AUTOTUNE).apply(distribute)


def make_stream_opener(dataset: tf.data.Dataset):
    """Returns a function that opens a prefetching NumPy iterator over `dataset`."""
    return dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator
