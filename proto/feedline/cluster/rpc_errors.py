"""Classifies and describes failed RPCs."""

from typing import Any

import grpc

from feedline.protocol.grpc_options import BUSY_TRAILER


def is_busy(call: Any) -> bool:
    """Returns whether the worker rejected the finished `call` because it is at a limit."""
    if call.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
        return False
    return BUSY_TRAILER in (call.trailing_metadata() or ())


def describe_rpc_error(error: Any) -> str:
    """Returns the status code and details of `error`, which is a failed call or an RpcError."""
    return f"{error.code().name}, {error.details()}"
