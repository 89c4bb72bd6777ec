"""gRPC settings. Client and server values are in one module because they must be compatible."""

import grpc

from feedline.protocol import feedline_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name

# The maximum time that Prepare waits for blocks before it returns those that are computed.
PREPARE_WAIT_SECONDS = 2.0
# The default time that Watch waits for a drain, and the maximum that a loader may request.
WATCH_WAIT_SECONDS, MAX_WATCH_SECONDS = 3.0, 15.0
# How long a loader's lease on a worker lasts after its last RPC.
LEASE_SECONDS = 60.0
# The maximum number of blocks in one Prepare or Fetch request.
MAX_BLOCKS = 16384
# The maximum attempts for a block that fails from crashes, compute limits or I/O errors.
MAX_ATTEMPTS = 3
MAX_REQUEST_BYTES = 64 << 20
# Trailing metadata of a RESOURCE_EXHAUSTED status that the client should retry after a delay.
# gRPC uses the same status code for an oversized message, which must not be retried.
BUSY_TRAILER = ("feedline-busy", "1")

# The status with which a Fetch ends when a block that it needs has failed.
FETCH_FAILURES = {
    pb.Failure.PIPELINE: grpc.StatusCode.INVALID_ARGUMENT,
    pb.Failure.NOT_DETERMINISTIC: grpc.StatusCode.DATA_LOSS,
    pb.Failure.TRANSIENT: grpc.StatusCode.ABORTED,
}

_COMMON_OPTIONS = [
    # Large frames, windows and reads double the throughput of a stream.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_min_read_chunk_size", 256 << 10),
    ("grpc.experimental.tcp_max_read_chunk_size", 4 << 20),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second worker on the same port would start, and get half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # The RPCs of a frozen or partitioned host end, and release their blocks, within a minute.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
]

CHANNEL_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.enable_http_proxy", 0),
    # The loader retries by itself, on another worker.
    ("grpc.enable_retries", 0),
    # RPCs to a frozen or partitioned worker fail within about five seconds.
    ("grpc.keepalive_time_ms", 1_000),
    ("grpc.keepalive_timeout_ms", 4_000),
    ("grpc.http2.ping_timeout_ms", 4_000),
    ("grpc.min_reconnect_backoff_ms", 4_000),  # Despite its name, the connect timeout.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
    # Connections to workers that are not in the current windows are closed.
    ("grpc.client_idle_timeout_ms", 60_000),
]
