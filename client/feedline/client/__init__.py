"""The trainer's side: a Loader that turns a pipeline's rows into batches."""

from feedline.client import fork_safety  # noqa: F401
from feedline.client.batching.builder import Spec
from feedline.client.loader import Loader
from feedline.client.stats import Stats
from feedline.cluster.credentials import Credentials
from feedline.protocol.errors import (
    FeedlineError,
    NotDeterministicError,
    PipelineError,
    StateError,
    WorkerError,
)

__all__ = [
    "Credentials",
    "FeedlineError",
    "Loader",
    "NotDeterministicError",
    "PipelineError",
    "Spec",
    "StateError",
    "Stats",
    "WorkerError",
]
