"""Restricts TensorFlow to one CPU thread per process, if a pipeline imports it."""

import os
import sys
from collections.abc import Sequence


class _ImportHook:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        # TensorFlow imports this first. Libraries look up "tensorflow" only to test for it.
        if name == "tensorflow.python":
            _set_environment()
        # TensorFlow imports JAX if it is installed, for a converter that workers do not use.
        elif name == "jax":
            spec = getattr(sys.modules.get("tensorflow"), "__spec__", None)
            if getattr(spec, "_initializing", False):
                raise ModuleNotFoundError("A worker hides JAX from TensorFlow.", name=name)


def _set_environment() -> None:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1"
    )
    # TensorFlow queries the cloud metadata server for credentials, with long timeouts. Google's
    # other libraries read this too, so a worker without TensorFlow does not set it.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    # oneDNN selects kernels by CPU model, so different workers would round differently.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Under op determinism it logs a harmless error for each block. Real errors are raised.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def confine_tensorflow() -> None:
    """Installs the import hook. Each process must call it before it imports the user's code."""
    sys.meta_path.insert(0, _ImportHook())
