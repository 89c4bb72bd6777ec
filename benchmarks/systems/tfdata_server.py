"""One tf.data service process: `dispatcher PORT`, or `worker PORT` with the dispatcher's port."""

import sys

import tensorflow as tf
import tensorflow_text  # noqa: F401 (registers the tokenizers' ops)


def main(role: str, port: str) -> None:
    service = tf.data.experimental.service
    if role == "dispatcher":
        server = service.DispatchServer(service.DispatcherConfig(port=int(port)))
    else:
        config = service.WorkerConfig(
            f"127.0.0.1:{port}", worker_address="127.0.0.1:%port%", heartbeat_interval_ms=100
        )
        server = service.WorkerServer(config)
    print("serving", flush=True)
    server.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
