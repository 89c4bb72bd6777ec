"""Certificates, keys and tokens in files that may be replaced while a process runs."""

import logging
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

TOKEN_HEADER = "authorization"
_RELOAD_INTERVAL_SECONDS = 1.0

log = logging.getLogger(__name__)


class ReloadingValue[T]:
    """Caches the result of `read_value` for one second.

    If a reload raises ValueError, the last valid value is retained, since a certificate and its
    key are seldom replaced atomically.

    Raises:
        ValueError: The first call of `read_value` raised it.
    """

    def __init__(self, read_value: Callable[[], T]) -> None:
        self._read_value, self._value = read_value, read_value()
        self._loaded_at, self._logged_error = time.monotonic(), ""

    def get(self) -> T:
        """Returns the value, after reloading it if it has expired."""
        if (now := time.monotonic()) > self._loaded_at + _RELOAD_INTERVAL_SECONDS:
            self._loaded_at = now
            try:
                self._value, self._logged_error = self._read_value(), ""
            except ValueError as error:
                if str(error) != self._logged_error:  # Do not repeat a warning every second.
                    log.warning("%s The last valid value stays in use.", error)
                self._logged_error = str(error)
        return self._value


class TlsMaterial(NamedTuple):
    """The contents of PEM files."""

    ca: bytes | None
    key: bytes | None
    cert: bytes | None


def read_tls(ca: Path | None, key: Path | None, cert: Path | None) -> TlsMaterial:
    """Returns the contents of the PEM files `ca`, `key` and `cert`, each of which may be None.

    Raises:
        ValueError: A file is unreadable or invalid. gRPC would only log a failed handshake.
    """
    tls = TlsMaterial(*(_read_file(path) if path else None for path in (ca, key, cert)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if ca is not None:
            context.load_verify_locations(ca)
    except OSError:
        raise ValueError(f"{ca} holds no certificate in PEM form.") from None
    try:
        if cert is not None:
            context.load_cert_chain(cert, key, password=b"")
    except OSError:
        raise ValueError(
            f"{cert} and {key} are not a certificate and its unencrypted key, in PEM form."
        ) from None
    return tls


def read_tokens(path: Path | None, text: str | None) -> list[bytes]:
    """Returns a header value for each line of the file `path`, or of `text` if `path` is None.

    Raises:
        ValueError: The file is unreadable, there is no token, or a token has invalid characters.
    """
    origin = str(path) if path else "The token"
    content = _read_file(path) if path else (text or "").encode()
    tokens = [line.strip() for line in content.splitlines()]
    if not any(tokens):
        raise ValueError(f"{origin} is empty. Make a token with `openssl rand -hex 32`.")
    if not all(0x20 < byte < 0x7F for token in tokens for byte in token):
        raise ValueError(f"{origin} must hold only printable ASCII, without spaces.")
    return [b"Bearer " + token for token in tokens if token]


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # `path` may be the secret itself, passed by mistake, which must not be logged.
        label = path if path.parent != Path() and "\n" not in str(path) else "A credentials file"
        raise ValueError(f"{label} cannot be read: {error.strerror}.") from None
