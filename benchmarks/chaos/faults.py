"""Two hosts read through random faults, and every batch is compared with a fault-free run."""

import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import xxhash

from benchmarks.chaos import cluster
from feedline.client import Loader

_WORKER_COUNT, _FEED_COUNT = 4, 2
# A small budget, so that faults hit in-flight RPCs and are not masked by prefetched batches.
_OPTIONS = {"batch_size": 4, "prefetch_bytes": 1 << 17, "timeout": 120}


def restart_host(node, severity):
    """Marks a trainer restart, which `run_with_faults` performs. It has no effect on `node`."""


_WEIGHTS = {
    cluster.kill_worker: 1,
    cluster.drain_worker: 1,
    cluster.freeze_worker: 3,
    cluster.kill_compute: 2,
    cluster.freeze_compute: 2,
    restart_host: 2,
}
_NETWORK_WEIGHTS = {cluster.partition_network: 3, cluster.drop_packets: 3, cluster.delay_packets: 2}


def run_with_faults(seed, fault_count, batch_count, use_links):
    """Reads `batch_count` batches under `fault_count` faults, which `seed` determines.

    Network faults are included if `use_links`. Returns the measurements, and whether every batch
    was correct.
    """
    rng, weights = random.Random(seed), _WEIGHTS | (_NETWORK_WEIGHTS if use_links else {})
    # The first faults are one of each kind, so that a short run has them all.
    kinds = [*weights, *rng.choices(list(weights), list(weights.values()), k=fault_count)]
    del kinds[fault_count:]
    digests, failover_count = [], 0
    with ExitStack() as stack:
        nodes = stack.enter_context(
            cluster.start_nodes(_WORKER_COUNT, "--store-bytes=8Mi", use_links=use_links)
        )
        executor = stack.enter_context(ThreadPoolExecutor(_WORKER_COUNT))

        def open_loader(feed):
            workers = [node.address for node in nodes]
            options = {"workers": workers, "feed": (feed, _FEED_COUNT), **_OPTIONS}
            return stack.enter_context(Loader("packed", args={"seed": seed}, **options))

        loaders, pending_faults = [open_loader(feed) for feed in range(_FEED_COUNT)], {}
        for fault_index, kind in enumerate(kinds):
            node, severity = rng.choice(nodes), rng.random()
            if node in pending_faults:  # Faults overlap, but not on one worker.
                pending_faults[node].result()
            pending_faults[node] = executor.submit(kind, node, severity)
            if kind is restart_host:
                old_loader = loaders[feed := int(severity * _FEED_COUNT)]
                old_loader.close()
                failover_count += old_loader.stats().failovers
                loaders[feed] = open_loader(feed)
                loaders[feed].set_state(json.loads(json.dumps(old_loader.get_state())))
            while len(digests) * fault_count < batch_count * (fault_index + 1):
                digests.append(_hash_batch([next(loader) for loader in loaders]))
            if (fault_index + 1) % 50 == 0:
                print(f"{fault_index + 1} faults so far", file=sys.stderr)
        for fault in pending_faults.values():
            fault.result()
        failover_count += sum(loader.stats().failovers for loader in loaders)
        dropped_count = sum(node.link.dropped_count for node in nodes if node.link)
    with (
        cluster.start_nodes(1) as (node,),
        Loader(
            "packed", args={"seed": seed}, workers=node.address, batch_size=4
        ) as reference_loader,
    ):
        mismatch_count = sum(digest != _hash_batch([next(reference_loader)]) for digest in digests)
    measurements = {
        "faults": dict(Counter(kind.__name__ for kind in kinds)),
        "failovers": failover_count,
        "packets dropped": dropped_count,
        "batches": len(digests),
        "distinct batches": len(set(digests)),
        "wrong batches": mismatch_count,
    }
    return measurements, mismatch_count == 0


def _hash_batch(feed_batches):
    """Hashes a global batch's names, dtypes and bytes, independently of its split into feeds."""
    digest = xxhash.xxh3_128()
    for name in sorted(feed_batches[0]):
        digest.update(f"{name} {feed_batches[0][name].dtype}".encode())
        for batch in feed_batches:
            digest.update(batch[name].tobytes())
    return digest.digest()
