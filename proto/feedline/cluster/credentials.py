"""Client credentials: how a loader verifies its workers, and authenticates to them."""

import ipaddress
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc

from feedline.cluster.addresses import get_host
from feedline.protocol.credential_files import (
    TOKEN_HEADER,
    ReloadingValue,
    TlsMaterial,
    read_tls,
    read_tokens,
)
from feedline.protocol.grpc_options import CHANNEL_OPTIONS

_OptionalPath = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """TLS is on if any `tls_` value is given, or if a token would leave this machine.

    Files are read again when they change. Each value has an environment variable, such as
    FEEDLINE_TLS_CA for `tls_ca`. A Loader reads those unless it is given Credentials.

    Args:
        tls_ca: The CA certificates that sign the workers' certificates. By default, public CAs.
        tls_server_name: The name in the workers' certificates. By default, that in `workers`.
        tls_cert: This client's certificate, for workers that have --tls-client-ca.
        tls_key: The private key of `tls_cert`.
        token_file: A file whose first line is a token, for workers that have --token-file.
        token: The token itself, instead of `token_file`.
        insecure: Send the token without TLS, to workers that have --insecure.

    Raises:
        ValueError: Only one of `tls_cert` and `tls_key` is set, or both `token_file` and `token`.
    """

    tls_ca: _OptionalPath = None
    tls_server_name: str | None = None
    tls_cert: _OptionalPath = None
    tls_key: _OptionalPath = None
    token_file: _OptionalPath = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError(
                "Give both tls_cert and tls_key (FEEDLINE_TLS_CERT and FEEDLINE_TLS_KEY), or none."
            )
        if self.token_file is not None and self.token is not None:
            raise ValueError(
                "Give token_file or token (FEEDLINE_TOKEN_FILE or FEEDLINE_TOKEN), not both."
            )


class ChannelFactory:
    """Opens gRPC channels with `credentials`, or with those in the environment if it is None.

    Raises:
        TypeError: `credentials` is not a Credentials.
        ValueError: A credential file, token or environment variable is invalid.
    """

    def __init__(self, credentials: Credentials | None = None) -> None:
        if credentials is None:
            credentials = _read_environment_credentials()
        if not isinstance(credentials, Credentials):  # The value may be a secret, so omit it.
            raise TypeError(f"credentials must be Credentials, not a {type(credentials).__name__}.")
        paths = (
            credentials.tls_ca,
            credentials.tls_key,
            credentials.tls_cert,
            credentials.token_file,
        )
        ca, key, cert, token_file = (
            None if path is None else Path(path).absolute() for path in paths
        )
        self._server_name, self._insecure = credentials.tls_server_name, credentials.insecure
        self._tls: ReloadingValue[TlsMaterial] | None = None
        if ca or cert or self._server_name:
            self._tls = ReloadingValue(partial(read_tls, ca, key, cert))
        self._tokens: ReloadingValue[list[bytes]] | None = None
        if token_file is not None or credentials.token is not None:
            self._tokens = ReloadingValue(partial(read_tokens, token_file, credentials.token))

    def load_tls(self) -> TlsMaterial | None:
        """Returns the current contents of the TLS files, or None if TLS is not configured."""
        return None if self._tls is None else self._tls.get()

    def select_tls(self, address: str) -> TlsMaterial | None:
        """Returns the TLS material for a channel to `address`, or None for plaintext."""
        tls = self.load_tls()
        is_local = address.startswith("unix:") or is_loopback(get_host(address))
        if tls is None and self._tokens is not None and not (is_local or self._insecure):
            return TlsMaterial(None, None, None)
        return tls

    def get_server_name(self, host_name: str) -> str:
        """Returns the name that the certificate of a worker behind `host_name` must have."""
        return self._server_name or host_name

    def open_channel(self, address: str, host_name: str) -> Any:
        """Returns a channel to `address`, which `host_name` resolved to.

        The channel keeps its certificates, so it must be replaced when `load_tls` changes.
        """
        options: list[tuple[str, Any]] = [*CHANNEL_OPTIONS, ("SingleThreadedUnaryStream", 1)]
        if (tls := self.select_tls(address)) is None:
            channel = grpc.insecure_channel(address, options)
        else:
            # The channel connects to an IP address, but the certificate has a host name.
            options.append(("grpc.ssl_target_name_override", self.get_server_name(host_name)))
            channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*tls), options)
        return channel if self._tokens is None else _TokenInjector(channel, self._tokens)


def _read_environment_credentials() -> Credentials:
    values: dict[str, Any] = {
        name: os.environ.get(f"FEEDLINE_{name.upper()}") or None
        for name in Credentials.__dataclass_fields__
    }
    if values["insecure"] not in (None, "0", "1"):
        raise ValueError(f"FEEDLINE_INSECURE must be 0 or 1, not {values['insecure']!r}.")
    return Credentials(**values | {"insecure": values["insecure"] == "1"})


def is_loopback(host: str) -> bool:
    """Returns whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class _TokenInjector:
    """Wraps a channel or one of its methods, and adds the token to each call's metadata.

    gRPC's call credentials would start a thread for each call.
    """

    wrapped: Any
    tokens: ReloadingValue[list[bytes]]

    def unary_unary(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(self.wrapped.unary_unary(*args, **kwargs), self.tokens)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(self.wrapped.unary_stream(*args, **kwargs), self.tokens)

    def close(self) -> None:
        self.wrapped.close()

    def __call__(self, request: Any, **options: Any) -> Any:
        return self.wrapped(request, metadata=self._build_metadata(), **options)

    def future(self, request: Any, **options: Any) -> Any:
        return self.wrapped.future(request, metadata=self._build_metadata(), **options)

    def _build_metadata(self) -> list[tuple[str, bytes]]:
        return [(TOKEN_HEADER, self.tokens.get()[0])]
