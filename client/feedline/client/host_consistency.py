"""Checks that all JAX processes are at the same position in the same stream."""

import json
import threading
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

import numpy as np

from feedline.protocol.errors import StateError

# An all-gather needs one shape in all processes, so each value is padded to this size.
_FIELD_BYTES = 64
# Limits on what an error message lists for one field.
_MAX_LISTED_VALUES, _MAX_LISTED_PROCESSES = 4, 8


def check_consistency(fields: dict[str, Any], timeout: float) -> None:
    """Compares `fields` across all JAX processes. It is a collective.

    Args:
        fields: JSON values by name. All processes must give the same names in the same order.
        timeout: Seconds to wait for the other processes.

    Raises:
        StateError: A value differs between processes. Every process raises the same error.
        TimeoutError: Another process did not join within `timeout`.
    """
    encoded = b"".join(
        json.dumps(value).encode().ljust(_FIELD_BYTES)[:_FIELD_BYTES] for value in fields.values()
    )
    local_values = np.frombuffer(encoded, np.uint8).reshape(len(fields), _FIELD_BYTES)
    all_values, differences = _gather_from_processes(local_values, timeout), []
    for field_index, name in enumerate(fields):
        processes_by_value = defaultdict(list)
        for process_index, process_values in enumerate(all_values):
            value = process_values[field_index].tobytes().decode(errors="replace").strip()
            processes_by_value[value].append(process_index)
        if len(processes_by_value) > 1:
            descriptions = [
                f"{value} in {_format_processes(process_indices)}"
                for value, process_indices in list(processes_by_value.items())[:_MAX_LISTED_VALUES]
            ]
            differences.append(f"the {name} is {' and '.join(descriptions)}")
    if differences:
        raise StateError(
            f"The hosts do not agree: {'; '.join(differences)}. Open every host's Loader with the "
            "same arguments and version=, and give them all the same state."
        )


def _gather_from_processes(local_values: np.ndarray[Any, Any], timeout: float) -> Any:
    import jax  # Imported here, because NumPy batches need no JAX.
    from jax.experimental import multihost_utils

    result: Future[Any] = Future()

    def run_allgather() -> None:
        try:
            with jax.transfer_guard("allow"):  # A trainer's guard is for accidental transfers.
                result.set_result(multihost_utils.process_allgather(local_values))
        except Exception as error:
            result.set_exception(error)

    # It runs on a thread, because a collective has no timeout.
    threading.Thread(target=run_allgather, name="feedline-consistency", daemon=True).start()
    try:
        return result.result(timeout)
    except TimeoutError:
        raise TimeoutError(
            f"check_hosts_agree() has waited {timeout:g} s for the other JAX processes. All must "
            "call it at the same point."
        ) from None


def _format_processes(process_indices: list[int]) -> str:
    noun = "processes" if len(process_indices) > 1 else "process"
    suffix = ", ..." if len(process_indices) > _MAX_LISTED_PROCESSES else ""
    return f"{noun} {', '.join(map(str, process_indices[:_MAX_LISTED_PROCESSES]))}{suffix}"
