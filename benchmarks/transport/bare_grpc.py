"""The transport bound: one grpcio stream that repeats a prebuilt 1 MiB message, never parsed."""

import asyncio
import sys
import time

import grpc

from benchmarks import processes
from feedline.common import malloc_tuning
from feedline.protocol.grpc_options import CHANNEL_OPTIONS, SERVER_OPTIONS

MESSAGE_BYTES = 1 << 20


def measure_bound(warmup: float, seconds: float) -> dict[str, float]:
    """Returns the stream's metrics over `seconds`, after `warmup` seconds."""
    from benchmarks.timing import get_total_cpu_seconds

    malloc_tuning.reuse_large_buffers()
    address = f"127.0.0.1:{processes.find_free_port()}"
    options = [*CHANNEL_OPTIONS, ("SingleThreadedUnaryStream", 1)]
    with (
        processes.run_servers([__name__, address]),
        grpc.insecure_channel(address, options) as channel,
    ):
        stream = channel.unary_stream("/bare/Stream")(b"")
        for duration in (warmup, seconds):
            total_cpu, trainer_cpu = get_total_cpu_seconds(), time.process_time()
            start, byte_count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < duration:
                byte_count += len(next(stream))
        return {
            "rate": byte_count / elapsed,
            "trainer_cpu": (time.process_time() - trainer_cpu) / byte_count,
            "cores_busy": (get_total_cpu_seconds() - total_cpu) / elapsed,
        }


async def _run_server(address: str) -> None:
    malloc_tuning.keep_freed_memory()
    message = bytes(range(256)) * (MESSAGE_BYTES // 256)

    async def stream_messages(request: bytes, context) -> None:
        while True:
            await context.write(message)

    methods = {"Stream": grpc.unary_stream_rpc_method_handler(stream_messages)}
    handler = grpc.method_handlers_generic_handler("bare", methods)
    server = grpc.aio.server(handlers=[handler], options=SERVER_OPTIONS)
    server.add_insecure_port(address)
    await server.start()
    print("serving", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_run_server(sys.argv[1]))
