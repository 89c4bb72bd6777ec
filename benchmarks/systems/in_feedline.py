"""Feedline with default settings, through each of its interfaces."""

import contextlib
import functools
import importlib
import subprocess
import tempfile
from typing import Any

from benchmarks import processes
from benchmarks.case import Entry
from feedline.client import Credentials, Loader

# Remote means one worker, with one compute process per core, over loopback TCP.
INTERFACES = ("remote", "remote-jax", "tls", "embedded", "embedded-jax", "in-process")


def make_entry(
    name: str, pipeline: str, batch_size: int | None, args=None, **settings: Any
) -> Entry:
    """Returns the Entry `name`, which reads `pipeline` at `batch_size`.

    `pipeline` is a "module:function" under benchmarks, which takes `args` and `once`. `settings`
    are `interface` and further fields of Entry.
    """
    interface = settings.pop("interface", "remote")
    run_args = {
        "pipeline": pipeline,
        "batch_size": batch_size,
        "interface": interface,
        **(args or {}),
    }
    return Entry(name, "systems.in_feedline:start_system", run_args, **settings)


@contextlib.contextmanager
def start_worker(module: str, *, tls: bool = False):
    """Starts a worker for `module` of benchmarks, with TLS if `tls`. Yields a Loader factory."""
    module_path = importlib.util.find_spec(f"benchmarks.{module}").origin
    port = processes.find_free_port()
    flags = ["--port", str(port), "--processes", str(processes.count_cores())]
    with contextlib.ExitStack() as stack:
        connect = functools.partial(Loader, workers=f"127.0.0.1:{port}")
        if tls:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            flags += ["--tls-cert", _write_certificate(directory), "--tls-key", f"{directory}/key"]
            credentials = Credentials(tls_ca=f"{directory}/cert", tls_server_name="localhost")
            connect = functools.partial(connect, credentials=credentials)
        stack.enter_context(processes.run_servers(["feedline.cli", "serve", module_path, *flags]))
        yield lambda name, **settings: stack.enter_context(connect(name, **settings))


@contextlib.contextmanager
def start_system(pipeline: str, batch_size: int | None, interface: str, **args: Any):
    """Yields a function that opens `pipeline` with `args` and `batch_size` through `interface`."""
    module, name = pipeline.split(":")
    settings = {"batch_size": batch_size}
    if interface.endswith("jax"):
        import jax

        mesh = jax.make_mesh((1,), ("data",))
        settings["sharding"] = jax.NamedSharding(mesh, jax.P("data"))
    if interface.startswith(("remote", "tls")):
        with start_worker(module, tls=interface == "tls") as connect:
            yield lambda: connect(name, args=args, **settings)
        return
    rows = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**args)
    with contextlib.ExitStack() as stack:
        if interface == "in-process":
            yield lambda: iter((rows.batch(batch_size) if batch_size else rows).collate())
        else:
            yield lambda: stack.enter_context(Loader(rows, **settings))


def _write_certificate(directory: str) -> str:
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += " -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout key -out cert"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return f"{directory}/cert"
