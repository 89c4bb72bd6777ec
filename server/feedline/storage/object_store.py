"""Object storage and web servers. Every request is retried, and no error or log holds a secret."""

import errno
import io
import logging
import os
import re
import ssl
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

from feedline.common.redaction import redact_secrets
from feedline.protocol.errors import PipelineError
from feedline.storage import store_clients
from feedline.storage.store_clients import Metadata, RangeResponse, StoreClient

# Seconds before each further try. The stores' own clients retry some failures before this does.
PAUSES = (0.1, 0.4, 1.5, 4.0)
_MAX_RETRY_AFTER_SECONDS = 30
_MIN_READ_AHEAD, _MAX_READ_AHEAD = 128 << 10, 16 << 20
HEADER_BYTES = 8 << 10
_MAX_CACHED_HEADERS = 1024
_URL = re.compile(r"[a-z][a-z0-9+]+://")
_WEB = ("http://", "https://")
# What stores call a tag of an object's content, and the time at which it was written.
_TAGS = ("crc32c", "ETag", "etag")
_TIMES = ("Last-Modified", "LastModified", "mtime", "modificationTime", "modify", "created")
# The top-level loggers of the libraries that see a request. Other clients add their own.
_library_loggers = {
    *("fsspec", "s3fs", "gcsfs", "huggingface_hub", "aiobotocore", "botocore", "google", "azure"),
    *("aiohttp", "asyncio", "httpcore", "httpcore2", "httpx", "httpx2", "requests", "urllib3"),
}

_clients: dict[str, StoreClient] = {}  # By origin.
_clients_lock = threading.Lock()
_headers: OrderedDict[tuple[str, str], bytes] = OrderedDict()  # By URL and version.


class Stat(NamedTuple):
    size: int
    tag: str  # Enters the fingerprint. Empty if the store has none.
    modified: str  # The version, which changes when the object does.


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_web_url(path: str) -> bool:
    return path.startswith(_WEB)


def split_url(path: str) -> tuple[str, str]:
    """A path without the query that a web address may end in, and that query."""
    name, mark, query = path.partition("?") if is_web_url(path) else (path, "", "")
    return name, mark + query


def strip_credentials(path: str) -> str:
    """Returns `path` without a URL's user and password, and without a web URL's query."""
    return re.sub(r"^([^/]*//)[^/]*@", r"\1", split_url(path)[0]) if is_url(path) else path


def redact_url(path: str) -> str:
    """A path without the password or signature that it may hold."""
    if not is_url(path):
        return path
    has_password = re.match(r"[^/]*//[^/]*:[^/]*@", path)
    return redact_secrets(strip_credentials(path) if is_web_url(path) or has_password else path)


def get_metadata(url: str) -> Metadata:
    """Returns the metadata of an object or a directory, or raises FileNotFoundError."""
    return _send_with_retries(url, lambda client: client.get_metadata(url))


def stat(url: str) -> Stat:
    if (metadata := get_metadata(url))["type"] == "directory":
        raise FileNotFoundError(errno.ENOENT, "No such file", redact_url(url))
    return parse_metadata(url, metadata)


def list_entries(
    directory: str, prefix: str = "", recursive: bool = False
) -> Iterator[tuple[str, Metadata | None]]:
    """Yields the name and metadata of each entry of `directory`, with None for a subdirectory.

    Args:
        directory: A URL that ends in a slash. One that does not exist has no entries.
        prefix: The store may omit the names that do not start with it.
        recursive: Yields the files at every depth instead. The client must support it.

    Raises:
        OSError: A page of the listing was refused or failed.
    """
    token = None
    while True:
        try:
            request = methodcaller("list_page", directory, prefix, recursive, token)
            entries, token = _send_with_retries(directory, request)
        except FileNotFoundError:
            if token:
                raise
            return
        yield from entries
        if not token:
            return


def fetch(url: str, start: int, stop: int, version: str = "") -> RangeResponse:
    """Returns bytes that lie inside the object, and their version if the store reports it.

    The caller must check the object afterwards, unless that equals the `version` that it expects.
    """

    def read_range(client: StoreClient) -> RangeResponse:
        response = client.read_range(url, start, stop, version)
        if len(response.data) > stop - start:
            raise store_clients.make_range_error(redact_url(url))
        if len(response.data) < stop - start:
            raise EOFError(f"received {len(response.data)} of {stop - start} bytes")
        return response

    return _send_with_retries(url, read_range) if start < stop else RangeResponse(b"", version)


class RangeReader(io.RawIOBase):
    """Reads by range, in requests that grow while the reading is sequential."""

    def __init__(self, url: str, size: int, version: str, expect: tuple[int, int] | None) -> None:
        self._url, self._size, self._version, self._expect = url, size, version, expect or (0, 0)
        self._position, self._run_start, self._read_ahead = 0, 0, _MIN_READ_AHEAD
        # Two ranges are held, as readers go back and forth between a file's head and their part.
        self._held: list[tuple[int, bytes]] = []
        self.is_verified = bool(version)  # Whether every response so far was of `version`.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        start, data = self._get_range(self._position, len(buffer))
        chunk = memoryview(data)[self._position - start :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def _get_range(self, position: int, count: int) -> tuple[int, bytes]:
        for start, data in self._held:
            if start <= position < start + len(data):
                return start, data
        first, last = self._expect
        if first - 1 <= position < last:  # The byte before a part tells if a line starts there.
            # The part's last record ends a little after it.
            margin = min(max((last - first) // 16, HEADER_BYTES), _MIN_READ_AHEAD)
            start, self._expect = max(first - 1, 0), (0, 0)
            self._run_start, data = start, self._fetch(start, last + margin)
        elif position < HEADER_BYTES and (header := _headers.get((self._url, self._version))):
            start, data, self._run_start, self._read_ahead = 0, header, 0, _MIN_READ_AHEAD
        elif position < min(first, HEADER_BYTES):
            start, data = 0, self._fetch(0, HEADER_BYTES)
        else:
            if not any(start + len(data) == position for start, data in self._held):
                self._run_start, self._read_ahead = position, _MIN_READ_AHEAD
            elif self._run_start == 0 and not last:  # A stream, which is read to its end.
                self._read_ahead = min(4 * self._read_ahead, _MAX_READ_AHEAD)
            else:  # Such as a row group's columns, after which all that was read ahead is wasted.
                run_bytes = position - self._run_start
                self._read_ahead = min(max(run_bytes // 8, _MIN_READ_AHEAD), _MAX_READ_AHEAD)
            start, data = position, self._fetch(position, position + count + self._read_ahead)
        self._held = [*self._held[-1:], (start, data)]
        return start, data

    def _fetch(self, start: int, stop: int) -> bytes:
        response = fetch(self._url, start, min(stop, self._size), self._version)
        self.is_verified &= response.version == self._version
        # Every block reads the first bytes of its file, so a process fetches them only once.
        if start == 0 and self.is_verified and self._size > _MIN_READ_AHEAD:
            _headers[self._url, self._version] = response.data[:HEADER_BYTES]
            if len(_headers) > _MAX_CACHED_HEADERS:
                _headers.popitem(last=False)
        return response.data


def parse_metadata(url: str, metadata: Metadata) -> Stat:
    """Returns an object's Stat, or raises PipelineError if it cannot be read by range."""
    if metadata.get("size") is None:
        raise PipelineError(
            f"The server of {redact_url(url)} does not tell the file's size. Copy it to the "
            "workers."
        )
    if metadata.get("contentEncoding") == "gzip":  # GCS then decompresses it, and ignores ranges.
        raise PipelineError(
            f"{url} has Content-Encoding: gzip, so it cannot be read by range. Remove that with "
            "`gcloud storage objects update --clear-content-encoding`."
        )
    tag = next((str(metadata[key]) for key in _TAGS if metadata.get(key)), "")
    written = next((metadata[key] for key in _TIMES if key in metadata), "")
    # A store may give a time in one form in a listing, and in another for one file.
    written = written.timestamp() if isinstance(written, datetime) else written
    return Stat(int(metadata["size"]), tag, metadata.get("content_version") or tag or str(written))


def _send_with_retries[Result](url: str, request: Callable[[StoreClient], Result]) -> Result:
    """Failures leave as an OSError with an errno, which tells them from damaged data."""
    origin, was_denied = store_clients.get_origin(url), False
    for attempt, pause in enumerate((*PAUSES, None)):
        client = None
        try:
            return request(client := _get_client(origin))
        except PipelineError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file", redact_url(url)) from None
        except Exception as error:  # Each store's client has errors of its own.
            problem, is_denied = _describe_error(error, url), _is_access_denied(error)
            if is_denied and (was_denied or pause is None):
                message = f"{problem}. Check the workers' credentials for"
                raise PermissionError(errno.EACCES, message, redact_url(url)) from None
            if pause is None:
                message = f"{len(PAUSES) + 1} tries failed ({type(error).__name__}: {problem})"
                raise OSError(errno.EIO, message, redact_url(url)) from None
            # A new client reads the credentials again and reconnects. An expired token is not
            # always recognizable: S3 answers a HEAD request with a bare 400.
            if is_denied or attempt == 1:
                with _clients_lock:
                    if client and _clients.get(origin) is client:
                        del _clients[origin]
            was_denied = is_denied
            time.sleep(0 if is_denied else max(pause, _get_retry_after_seconds(error)))
    raise AssertionError


def _get_client(origin: str) -> StoreClient:
    with _clients_lock:
        if origin not in _clients:
            _install_log_redaction()
            client = _clients[origin] = store_clients.create_client(origin)
            _library_loggers.add(type(client.filesystem).__module__.partition(".")[0])
        return _clients[origin]


def _describe_error(error: Exception, url: str) -> str:
    """A client may quote a password or a query by itself, where no pattern would find it."""
    problem = redact_secrets(str(error).replace(url, redact_url(url)))
    password = re.match(r"[^/]*//[^/:]*:([^/]+)@", url)
    for secret in filter(None, (password and password[1], split_url(url)[1][1:])):
        problem = problem.replace(secret, "<redacted>")
    return problem


def _is_access_denied(error: Exception) -> bool:
    """As s3fs says it, as aiohttp and httpx do, and as gcsfs does for 401 and for 403."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return (
        isinstance(error, PermissionError | ssl.SSLCertVerificationError)
        or (status or getattr(response, "status_code", None)) in (401, 403)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
    )


def _get_retry_after_seconds(error: Exception) -> int:
    value = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    return min(int(value), _MAX_RETRY_AFTER_SECONDS) if value.isdecimal() else 0


@cache
def _install_log_redaction() -> None:
    """Redacts the storage libraries' records, whichever handlers the process has.

    A filter would not do: one on a logger does not see the records of its child loggers.
    """
    create_record = logging.getLogRecordFactory()

    def create_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = create_record(*arguments, **options)
        if (record.name or "").partition(".")[0] in _library_loggers:
            try:
                message = record.getMessage()
            except TypeError, ValueError:  # A malformed logging call must not fail a request.
                message = str(record.msg)
            record.msg, record.args = redact_secrets(message), ()
            if record.exc_info and record.exc_info[1]:
                lines = traceback.format_exception(record.exc_info[1])
                record.exc_info, record.exc_text = None, redact_secrets("".join(lines).rstrip())
        return record

    logging.setLogRecordFactory(create_redacted_record)
