"""A worker's transport security and authentication: TLS, client certificates and bearer tokens."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from feedline.protocol.credential_files import TOKEN_HEADER, ReloadingValue, read_tls, read_tokens
from feedline.protocol.errors import WorkerError

_HEALTH_METHOD_PREFIX = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class SecurityConfig:
    """The security flags of `feedline serve`.

    Args:
        tls_cert: The worker's certificate. Without it, the worker serves plaintext.
        tls_key: The private key of `tls_cert`.
        tls_client_ca: If set, clients need a certificate that one of these CAs has signed.
        token_file: If set, clients need one of the tokens in this file, which has one per line.
        token: The tokens themselves, instead of `token_file`.
    """

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def has_token(self) -> bool:
        """Whether clients must present a token."""
        return self.token_file is not None or self.token is not None

    def make_credentials(self) -> grpc.ServerCredentials | None:
        """Returns credentials that reload the TLS files for new connections, or None without TLS.

        Raises:
            WorkerError: A file is unreadable or invalid.
        """
        if self.tls_cert is None:
            return None
        try:
            tls_files = ReloadingValue(
                lambda: read_tls(self.tls_client_ca, self.tls_key, self.tls_cert)
            )
        except ValueError as error:
            raise WorkerError(str(error)) from None
        current = tls_files.get()

        def build_configuration() -> Any:
            key_pair: Any = (current.key, current.cert)
            return grpc.ssl_server_certificate_configuration([key_pair], current.ca)

        def fetch_configuration() -> Any:
            nonlocal current
            previous, current = current, tls_files.get()
            return None if current == previous else build_configuration()

        return grpc.dynamic_ssl_server_credentials(
            build_configuration(), fetch_configuration, current.ca is not None
        )

    def make_interceptors(self) -> list[grpc.aio.ServerInterceptor]:
        """Returns the interceptor that checks tokens, or an empty list if none is required.

        Raises:
            WorkerError: The token file is unreadable, or a token is invalid.
        """
        if not self.has_token:
            return []
        try:
            return [
                _TokenInterceptor(ReloadingValue(lambda: read_tokens(self.token_file, self.token)))
            ]
        except ValueError as error:
            raise WorkerError(str(error)) from None


class _TokenInterceptor(grpc.aio.ServerInterceptor):
    """Authenticates every method except health checks, before the request is read."""

    def __init__(self, tokens: ReloadingValue[list[bytes]]) -> None:
        self._tokens = tokens

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata or ()).get(TOKEN_HEADER, "")
        presented = header.encode(errors="replace")
        is_valid = any(hmac.compare_digest(presented, token) for token in self._tokens.get())
        if is_valid or handler_call_details.method.startswith(_HEALTH_METHOD_PREFIX):
            return await continuation(handler_call_details)
        reason = "does not know this token" if header else "needs a token"

        async def abort_call(_: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                f"the worker {reason}; set FEEDLINE_TOKEN_FILE to a file with one of its tokens",
            )

        return grpc.stream_stream_rpc_method_handler(abort_call)
