"""Formats a worker's log as text, or as one JSON object per line, with secrets redacted."""

import json
import logging
from datetime import UTC, datetime

from feedline.cli import output
from feedline.common.redaction import redact_secrets

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return output.sanitize_lines(redact_secrets(super().format(record)))


class _JsonFormatter(logging.Formatter):
    """Writes the `extra` argument of a logging call as additional fields."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact_secrets(super().format(record)),
        }
        extra = {
            name: redact_secrets(value) if isinstance(value, str) else value
            for name, value in vars(record).items()
            if name not in _STANDARD_ATTRIBUTES and name not in entry
        }
        return json.dumps(entry | extra, default=lambda value: redact_secrets(str(value)))


FORMATS = {
    "text": _TextFormatter("%(asctime)s %(levelname)s %(message)s"),
    "json": _JsonFormatter(),
}


def configure_logging(level: str, log_format: str) -> None:
    """Logs warnings, and Feedline's records from `level` up, to stderr in `log_format`."""
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[log_format])
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("feedline").setLevel(level.upper())
