"""Distinguishes a TLS misconfiguration from a worker that has not started yet.

gRPC reports both as UNAVAILABLE, with the cause only in free text. The ssl module raises typed
errors, so the handshake is repeated with it. No credentials or requests are sent.
"""

import os
import socket
import ssl
from collections.abc import Iterable
from importlib import resources

from feedline.cluster.addresses import get_host
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.credentials import ChannelFactory

_TIMEOUT_SECONDS = 0.5
# OpenSSL's reason codes for a peer that answers in plaintext. They differ between its releases.
_PLAINTEXT_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


def is_tls_misconfigured(
    workers: Iterable[WorkerConnection], channel_factory: ChannelFactory
) -> bool:
    """Returns whether all `workers` lack TLS or a certificate that `channel_factory` trusts."""
    context = None
    for worker in workers:
        if (tls := channel_factory.select_tls(worker.address)) is None:
            return False
        try:
            with _connect_socket(worker.address) as connection:
                context = context or _create_context(tls.ca)
                server_name = channel_factory.get_server_name(worker.host_name)
                context.wrap_socket(connection, server_hostname=server_name).close()
        except ssl.SSLCertVerificationError:
            continue
        except ssl.SSLError as error:
            if error.reason in _PLAINTEXT_REASONS:
                continue
        except OSError, ValueError:  # Unreachable, or ssl cannot encode the server name.
            pass
        return False
    return True


def _connect_socket(address: str) -> socket.socket:
    scheme, _, path_or_port = address.rpartition(":")
    if scheme != "unix":
        return socket.create_connection((get_host(address), int(path_or_port)), _TIMEOUT_SECONDS)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_TIMEOUT_SECONDS)
    connection.connect_ex(path_or_port)  # If this fails, the handshake raises OSError.
    return connection


def _create_context(ca: bytes | None) -> ssl.SSLContext:
    """Returns a context that is at least as permissive as gRPC, since a rejection is fatal."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.set_alpn_protocols(["h2"])
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if ca is None:  # gRPC then uses one of these three sets of roots.
        ca = resources.read_binary("grpc._cython", "_credentials/roots.pem")
        context.load_default_certs()
        if roots_path := os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
            context.load_verify_locations(roots_path)
    context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
    return context
