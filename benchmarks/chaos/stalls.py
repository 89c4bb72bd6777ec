"""How long a trainer waits when one of three workers fails, and the others have capacity."""

import signal
import time

from benchmarks.chaos import cluster
from feedline.client import Loader

# A step takes 50 ms and 32 rows. A worker makes 1,000 rows a second at most, so two are enough.
_STEP_SECONDS, _BATCH_SIZE, _ROW_SECONDS = 0.05, 32, 0.001
# The maximum wait for each fault, in seconds. A next() that finds its batch ready adds nothing.
_MAX_WAIT_SECONDS = {"nothing": 0, "drain": 0, "kill": 1, "freeze": 10, "partition": 10}


def measure_stalls(repeats, prefetch_steps, use_links):
    """Injects each fault `repeats` times, with a prefetch budget of `prefetch_steps` batches.

    Partitions are included if `use_links`. Returns the measurements, and whether all met targets.
    """
    faults = [fault for fault in _MAX_WAIT_SECONDS if use_links or fault != "partition"]
    waits = {fault: [] for fault in faults}
    with cluster.start_nodes(3, use_links=use_links) as nodes:
        for repeat in range(repeats):
            for fault in faults:
                waits[fault].append(_measure_wait(fault, nodes, nodes[repeat % 3], prefetch_steps))
    measurements = {f"seconds waited after {fault}": seconds for fault, seconds in waits.items()}
    return measurements, all(max(waits[fault]) <= _MAX_WAIT_SECONDS[fault] for fault in faults)


def _measure_wait(fault, nodes, faulty_node, prefetch_steps):
    with Loader(
        "costly",
        args={"seconds": _ROW_SECONDS},
        workers=[node.address for node in nodes],
        batch_size=_BATCH_SIZE,
        prefetch_bytes=prefetch_steps * _BATCH_SIZE * 1040,
    ) as loader:
        _run_steps(loader, 90)
        initial_wait_seconds, processes = loader.stats().wait_seconds, faulty_node.list_processes()
        if fault == "partition":
            faulty_node.link.loss_rate = 1
        elif fault == "freeze":
            for process in processes:
                process.suspend()
        elif fault != "nothing":
            faulty_node.process.send_signal(signal.SIGTERM if fault == "drain" else signal.SIGKILL)
        _run_steps(loader, 200)
        stats = loader.stats()
    assert stats.failovers or fault == "nothing", f"the loader never used {faulty_node.address}"
    if fault == "partition":
        faulty_node.link.loss_rate = 0
    elif fault == "freeze":
        for process in processes:
            process.resume()
    elif fault != "nothing":
        faulty_node.restart(signal.SIGKILL)
    return round(stats.wait_seconds - initial_wait_seconds, 3)


def _run_steps(loader, step_count):
    for _ in range(step_count):
        next(loader)
        time.sleep(_STEP_SECONDS)
