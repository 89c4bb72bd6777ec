"""Feedline beside its peers, on the same records and cores: `python -m benchmarks --help`."""

import os

# Set before any library loads, and inherited by every process that a benchmark starts.
os.environ.update(
    NO_GCE_CHECK="true",  # TensorFlow otherwise probes cloud metadata hosts.
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    no_grpc_proxy="localhost,127.0.0.1",
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
