"""Validates `host:port` targets and resolves them to worker addresses."""

import socket


def validate_address(target: str) -> str:
    """Returns `target`, or raises ValueError unless it is `host:port` or `unix:path`."""
    host, _, port = target.rpartition(":") if isinstance(target, str) else ("", "", "")
    is_host_name = host and not {*host} & {*"/, "}
    if host != "unix" and not (is_host_name and port.isdigit() and int(port) < 65536):
        raise ValueError(f"workers must be 'host:port' or a list of them, not {target!r}.")
    return target


def get_host(target: str) -> str:
    """Returns the host of `target`, without IPv6 brackets or a trailing dot."""
    return target.rpartition(":")[0].strip("[]").rstrip(".")


def resolve_address(target: str) -> list[str]:
    """Returns the addresses that `target` resolves to, or an empty list if the lookup fails."""
    host, _, port = target.rpartition(":")
    if host == "unix":
        return [target]
    try:
        records = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return []
    # A dual-stack worker must count once, so IPv6 is used only if there is no IPv4 address.
    ipv4_addresses = [
        f"{endpoint[0]}:{port}" for family, *_, endpoint in records if family == socket.AF_INET
    ]
    return ipv4_addresses or [f"[{endpoint[0]}]:{port}" for *_, endpoint in records]
