"""feedline serve"""

import ipaddress
import os
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from feedline.cli import logs, options
from feedline.cluster.credentials import is_loopback
from feedline.storage import scratch_cache
from feedline.worker import server
from feedline.worker.compute import resources, tf_limits
from feedline.worker.jobs.catalog import Catalog
from feedline.worker.rpc.security import SecurityConfig
from feedline.worker.server import METRICS_PORT_OFFSET, ListenAddresses, Settings

_PORT = click.IntRange(0, 65535)
_CREDENTIAL_FILE_FLAGS = ("tls_cert", "tls_key", "tls_client_ca", "token_file")


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise ValueError(f"{text!r} is not a size, such as 512Mi or 2Gi")
    return int(Fraction(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _parse_host(text: str) -> str:
    host = text.strip("[]")
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    if not re.fullmatch(r"[\w.-]+", host):
        raise ValueError(f"{text!r} is not a name or an address. The port goes in --port")
    return host


def _parse_seconds_or_zero(text: str) -> float:
    with suppress(ValueError):
        if float(text) == 0:
            return 0
    return options.parse_seconds(text)


def _make_credential_option[F: Callable[..., Any]](flag: str, help_text: str) -> Callable[[F], F]:
    variable = "FEEDLINE" + flag[1:].replace("-", "_").upper()
    path_type = click.Path(path_type=Path)
    return click.option(flag, type=path_type, envvar=variable, show_envvar=True, help=help_text)


@click.command(context_settings={"show_default": True})
@click.argument("pipelines", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--host",
    default=Settings.host,
    type=_parse_host,
    metavar="ADDRESS",
    help="The address to listen on.",
)
@click.option(
    "--port", default=Settings.port, type=_PORT, help="The gRPC port; 0 selects a free one."
)
@click.option(
    "--metrics-port",
    type=_PORT,
    show_default=f"--port + {METRICS_PORT_OFFSET}, or a free one",
    help="The port of Prometheus metrics.",
)
@click.option("--health-port", type=_PORT, help="A port with only gRPC health, and without TLS.")
@click.option(
    "--processes",
    type=click.IntRange(1),
    default=resources.get_cpu_count,
    show_default="the cores, within the container's quota",
    help="Blocks to compute at once.",
)
@click.option(
    "--store-bytes",
    type=_parse_size,
    default=f"{Settings.store_bytes >> 30}Gi",
    metavar="SIZE",
    help="Memory for computed blocks.",
)
@click.option(
    "--scratch-dir",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    show_default="the temporary directory",
    help="Where to keep decoded copies of large compressed files.",
)
@click.option(
    "--scratch-bytes",
    type=_parse_size,
    show_default=f"half of what is free, up to {scratch_cache.DEFAULT_LIMIT >> 30}Gi",
    metavar="SIZE",
    help="Disk space for those copies.",
)
@click.option(
    "--block-timeout",
    type=options.parse_seconds,
    default=Settings.block_timeout,
    metavar="SECONDS",
    help="The time limit for computing one block.",
)
@click.option(
    "--drain-seconds",
    type=_parse_seconds_or_zero,
    default=Settings.drain_seconds,
    metavar="SECONDS",
    help="The maximum time to keep serving after SIGTERM, while loaders move to other workers.",
)
@_make_credential_option("--tls-cert", "The worker's certificate chain, which turns TLS on.")
@_make_credential_option("--tls-key", "The private key for --tls-cert.")
@_make_credential_option(
    "--tls-client-ca", "Require client certificates that one of these has signed."
)
@_make_credential_option(
    "--token-file", "Require one of these tokens, one per line. Or set FEEDLINE_TOKEN."
)
@click.option(
    "--insecure", is_flag=True, help="Allow a --host beyond loopback without TLS or authentication."
)
@click.option("--log-level", default="info", type=click.Choice(["info", "warning", "error"]))
@click.option("--log-format", default="text", type=click.Choice(list(logs.FORMATS)))
def serve(pipelines: Path, insecure: bool, log_level: str, log_format: str, **flags: Any) -> None:
    """Start a worker for the functions in PIPELINES that are annotated `-> Pipeline`."""
    files = {name: flags.pop(name) for name in _CREDENTIAL_FILE_FLAGS}
    # The token is removed from the environment, which pipelines and their subprocesses can read.
    security = SecurityConfig(**files, token=os.environ.pop("FEEDLINE_TOKEN", None))
    settings = Settings(security=security, **flags)
    _check_security(security, settings.host, insecure)
    logs.configure_logging(log_level, log_format)
    tf_limits.confine_tensorflow()
    catalog = Catalog.load(pipelines)

    def print_addresses(addresses: ListenAddresses) -> None:
        health = f"health on {addresses.health_address}, " if addresses.health_address else ""
        click.echo(
            f"serving {', '.join(catalog.functions)} on {addresses.address} with "
            f"{settings.processes} processes, {health}"
            f"metrics on http://{addresses.metrics_address}/metrics"
        )

    server.run_worker(catalog, settings, print_addresses)


def _check_security(security: SecurityConfig, host: str, insecure: bool) -> None:
    if (security.tls_cert is None) != (security.tls_key is None):
        raise click.UsageError("Give both --tls-cert and --tls-key, or none.")
    if security.tls_client_ca and not security.tls_cert:
        raise click.UsageError("--tls-client-ca needs TLS. Give --tls-cert and --tls-key too.")
    if security.token_file and security.token is not None:
        raise click.UsageError("Give --token-file or FEEDLINE_TOKEN, not both.")
    missing = []
    if security.tls_cert is None:
        missing.append("encryption (--tls-cert and --tls-key)")
    if not (security.has_token or security.tls_client_ca):
        missing.append("authentication (--token-file or --tls-client-ca)")
    if missing and not insecure and not is_loopback(host):
        raise click.UsageError(
            f"On --host {host}, others could read the data, as there is no "
            f"{' and no '.join(missing)}. Add that, or --insecure if the network is trusted."
        )
