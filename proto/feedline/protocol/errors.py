"""The errors that Feedline raises, and their conversion to and from `Failure` messages."""

from feedline.common.redaction import redact_secrets
from feedline.protocol import feedline_pb2 as pb


class FeedlineError(Exception):
    """Base class of Feedline's errors. Passwords and queries of URLs in messages are redacted."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(
            *(redact_secrets(value) if isinstance(value, str) else value for value in arguments)
        )


class PipelineError(FeedlineError):
    """A pipeline cannot be built or run: its code, its arguments or its data are at fault."""


class NotDeterministicError(PipelineError):
    """The same block gave different rows when it was computed twice."""


class WorkerError(FeedlineError):
    """Workers failed to run the job: they crashed, had I/O errors, or serve different versions."""


class SourceUnavailableError(WorkerError, PipelineError):
    """A source could not be opened because of an I/O error that may be transient. Hosts retry."""


class StateError(FeedlineError):
    """A saved state is corrupt, or belongs to another stream."""


_ERROR_TYPES = {
    pb.Failure.NOT_DETERMINISTIC: NotDeterministicError,
    pb.Failure.TRANSIENT: WorkerError,
    pb.Failure.PIPELINE: PipelineError,
}


def to_failure(error: FeedlineError) -> pb.Failure:
    """Returns the message that carries `error`, which is a PipelineError or a WorkerError."""
    kind = next(kind for kind, error_type in _ERROR_TYPES.items() if isinstance(error, error_type))
    # File names and users' messages may hold lone surrogates, which protobuf rejects.
    return pb.Failure(kind=kind, message=str(error).encode(errors="backslashreplace").decode())


def from_failure(failure: pb.Failure) -> FeedlineError:
    """Returns the error that `failure` carries, for the caller to raise."""
    return _ERROR_TYPES[failure.kind](failure.message)
