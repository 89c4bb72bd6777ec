"""A busy worker is identified by trailing metadata, whatever the status message is."""

import asyncio

import grpc

from feedline.cluster.rpc_errors import is_busy
from feedline.worker.rpc.admission import reject_call


def test_only_an_admission_rejection_counts_as_busy():
    async def handle_request(request, context):
        if request == b"reject":
            await reject_call(context, "3 calls")
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, request.decode())

    def send_request(port, request):
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_unary("/Test/Call").future(request, timeout=30)
            call.exception()
            return call

    async def check_responses():
        methods = {"Call": grpc.unary_unary_rpc_method_handler(handle_request)}
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("Test", methods)],
            options=[("grpc.max_receive_message_length", 100)],
        )
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            rejected = await asyncio.to_thread(send_request, port, b"reject")
            assert is_busy(rejected)
            for request in (rejected.details().encode(), bytes(1000)):
                call = await asyncio.to_thread(send_request, port, request)
                assert call.code() == rejected.code()
                assert not is_busy(call)
        finally:
            await server.stop(None)

    asyncio.run(check_responses())
