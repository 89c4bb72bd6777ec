"""Worker authentication and TLS, and credential rotation under a running loader."""

import os
import re
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

from certificates import create_certificates
from feedline import pipeline as fp
from feedline.cli.main import feedline
from feedline.client import Credentials, Loader, WorkerError
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.credentials import ChannelFactory
from feedline.cluster.tls_diagnosis import is_tls_misconfigured
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import SERVICE
from harness import ROOT, SUPPORT_DIRECTORY, Worker, list_rows, take, wait_until
from run_page import iterate_code_blocks

TOKEN, NEXT_TOKEN = "first-made-up-token", "second-made-up-token"


def create_credential_files(directory):
    create_certificates(directory)
    (directory / "token").write_text(f"{TOKEN}\n")
    return directory


def list_worker_flags(directory):
    names = {"tls-cert": "worker.pem", "tls-key": "worker.key", "tls-client-ca": "ca.pem"}
    return [
        f"--{flag}={directory / name}" for flag, name in {**names, "token-file": "token"}.items()
    ]


def get_client_files(directory):
    names = {"tls_ca": "ca.pem", "tls_cert": "client.pem", "tls_key": "client.key"}
    return {key: str(directory / name) for key, name in {**names, "token_file": "token"}.items()}


def open_loader(worker, credentials=None, host="localhost", **options):
    options = {"args": {"count": 10**6}, "batch_size": 5, "prefetch_bytes": 1, **options}
    credentials = credentials and Credentials(**credentials)
    return Loader("numbered", workers=f"{host}:{worker.port}", credentials=credentials, **options)


@pytest.fixture(scope="module")
def trusted_directory(tmp_path_factory):
    return create_credential_files(tmp_path_factory.mktemp("trusted_directory"))


@pytest.fixture(scope="module")
def untrusted_directory(tmp_path_factory):
    return create_credential_files(tmp_path_factory.mktemp("untrusted_directory"))


@pytest.fixture(scope="module")
def secure_worker(trusted_directory):
    """A worker with mutual TLS and a token, configured by environment variables."""
    file_names = {"TLS_CERT": "worker.pem", "TLS_KEY": "worker.key", "TLS_CLIENT_CA": "ca.pem"}
    env = {f"FEEDLINE_{name}": str(trusted_directory / file) for name, file in file_names.items()}
    with Worker(
        None, "--health-port=0", env={**os.environ, **env, "FEEDLINE_TOKEN": TOKEN}
    ) as worker:
        yield worker


def test_credentials_come_from_the_environment_or_the_argument(
    secure_worker, trusted_directory, monkeypatch
):
    by_address = {
        **get_client_files(trusted_directory),
        "tls_server_name": "localhost",
        "token_file": None,
        "token": TOKEN,
    }
    with open_loader(secure_worker, by_address, "127.0.0.1") as loader:
        assert next(loader)["id"].tolist() == [1, 2, 3, 4, 5]
    assert TOKEN not in repr(Credentials(**by_address))
    for name, path in get_client_files(trusted_directory).items():
        monkeypatch.setenv(f"FEEDLINE_{name.upper()}", path)
    with open_loader(secure_worker) as loader:
        assert next(loader)["id"].tolist() == [1, 2, 3, 4, 5]


def test_errors_name_the_missing_or_invalid_credential(
    secure_worker, trusted_directory, untrusted_directory
):
    untrusted_client = {
        name: get_client_files(untrusted_directory)[name] for name in ("tls_cert", "tls_key")
    }
    for overrides, error, pattern in [
        ({"token_file": None}, WorkerError, "needs a token.*FEEDLINE_TOKEN_FILE"),
        ({"token_file": None, "token": TOKEN[:-1]}, WorkerError, "does not know this token"),
        ({"tls_ca": untrusted_directory / "ca.pem"}, WorkerError, "TLS failed.*FEEDLINE_TLS_CA"),
        ({"tls_server_name": "other.test"}, WorkerError, "TLS failed.*SERVER_NAME"),
        (dict.fromkeys(untrusted_client), TimeoutError, "set FEEDLINE_TLS_CERT"),
        (untrusted_client, TimeoutError, "has signed this client's certificate"),
        (dict.fromkeys([*untrusted_client, "tls_ca"]), TimeoutError, "set FEEDLINE_TLS_CA"),
    ]:
        with pytest.raises(error, match=pattern) as caught:
            open_loader(
                secure_worker,
                get_client_files(trusted_directory) | overrides,
                timeout=0.3 if error is TimeoutError else 30,
            )
        assert TOKEN[:-1] not in str(caught.value)


def test_tls_diagnosis_reports_only_workers_that_fail_verification(
    secure_worker, trusted_directory, untrusted_directory, workers
):
    def diagnose(addresses, **overrides):
        factory = ChannelFactory(Credentials(**get_client_files(trusted_directory) | overrides))
        connections = [WorkerConnection(address, "localhost", factory) for address in addresses]
        return is_tls_misconfigured(connections, factory)

    assert not diagnose([secure_worker.address])
    assert diagnose([secure_worker.address], tls_ca=None)
    assert diagnose([secure_worker.address, workers[0]], tls_ca=untrusted_directory / "ca.pem")
    assert not diagnose([workers[0], secure_worker.address])
    assert not diagnose([f"unix:{trusted_directory}/missing.socket"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    assert not diagnose([workers[0], address])  # A worker that has not started may still be valid.


def test_a_token_requires_tls_beyond_loopback_unless_insecure(monkeypatch):
    # Linux routes 0.0.0.0 to this machine, although it is not a loopback address.
    with Worker(env=os.environ | {"FEEDLINE_TOKEN": TOKEN}) as worker:
        open_loader(worker, {"token": TOKEN}).close()
        with pytest.raises(WorkerError, match="TLS failed"):
            open_loader(worker, {"token": TOKEN}, "0.0.0.0")
        monkeypatch.setenv("FEEDLINE_TOKEN", TOKEN)
        monkeypatch.setenv("FEEDLINE_INSECURE", "1")
        open_loader(worker, None, "0.0.0.0").close()


@pytest.mark.slow
@pytest.mark.usefixtures("trusted_directory")  # It skips where there is no openssl.
def test_documented_tls_setup_works(tmp_path, monkeypatch):
    script, _ = next(iterate_code_blocks(ROOT / "docs" / "security.md", "sh"))
    setup_script, worker_flags, trainer_settings = re.split(
        "feedline serve .* --host \\S+|\n#.*\nexport", script
    )
    monkeypatch.chdir(tmp_path)
    subprocess.run(["sh", "-ec", setup_script], check=True, capture_output=True)
    with Worker(None, *worker_flags.split()) as worker:
        for setting in trainer_settings.split():
            monkeypatch.setenv(*setting.split("="))
        with open_loader(worker) as loader:
            assert next(loader)["id"].tolist() == [1, 2, 3, 4, 5]


def test_every_call_needs_the_token(secure_worker, trusted_directory):
    pems = [
        (trusted_directory / name).read_bytes() for name in ("ca.pem", "client.key", "client.pem")
    ]
    tls = grpc.ssl_channel_credentials(*pems)
    with grpc.secure_channel(f"localhost:{secure_worker.port}", tls) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Worker"].methods:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/{SERVICE}/{method.name}")(b"", timeout=30)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_compute_processes_do_not_inherit_the_token(secure_worker):
    assert secure_worker.address
    environments = [
        child.environ() for child in psutil.Process(secure_worker.process.pid).children()
    ]
    assert [("FEEDLINE_TLS_KEY" in env, TOKEN in str(env)) for env in environments] == [
        (True, False)
    ] * 2


def test_health_port_is_plaintext_and_serves_only_health_checks(secure_worker):
    with grpc.insecure_channel(
        re.search(r"health on (\S+),", secure_worker.read_startup_line())[1]
    ) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(f"/{SERVICE}/Open")(b"", timeout=30)
        assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.slow
def test_secrets_rotate_under_a_running_loader_and_are_never_logged(
    tmp_path, trusted_directory, untrusted_directory, caplog
):
    active_directory = shutil.copytree(trusted_directory, tmp_path / "active_directory")

    def is_rejected(credentials):
        try:
            open_loader(worker, credentials).close()
        except WorkerError:
            return True
        return False

    with (
        open(tmp_path / "log", "w") as log,
        Worker(None, *list_worker_flags(active_directory), stderr=log) as worker,
        open_loader(worker, get_client_files(active_directory), timeout=60) as loader,
    ):
        batches = take(loader, 3)
        (active_directory / "token").write_text(f"{NEXT_TOKEN}\n")
        wait_until(lambda: is_rejected(get_client_files(trusted_directory)))
        batches += take(loader, 20)
        shutil.copytree(
            untrusted_directory, active_directory, dirs_exist_ok=True
        )  # Another CA, and the old token.
        wait_until(lambda: not is_rejected(get_client_files(untrusted_directory)))
        assert is_rejected(get_client_files(trusted_directory))
        worker.kill()  # The loader's connection outlives its certificate, so make it reconnect.
        with Worker(
            None,
            *list_worker_flags(active_directory),
            "--drain-seconds=0",
            port=worker.port,
            stderr=log,
        ):
            batches += take(loader, 20)
    assert [row["id"] for row in list_rows(batches)] == list(range(1, 216))
    logged = (tmp_path / "log").read_text() + caplog.text
    assert "Opened pipeline" in logged
    assert "made-up-token" not in logged
    assert (trusted_directory / "worker.key").read_text().split("\n")[1] not in logged


@pytest.mark.parametrize(
    ("flag_indices", "pattern"),
    [
        ([], "no encryption .* and no authentication .* --insecure"),
        ([0, 1], "there is no authentication"),
        ([3], "there is no encryption"),
        ([0, 3], "both --tls-cert and --tls-key"),
        ([2, 3], "--tls-client-ca needs TLS"),
        ([0, 1, 2], "allowed"),
        ([0, 1, 3], "allowed"),
        ([4], "allowed"),
    ],
)
def test_serving_beyond_loopback_requires_tls_and_authentication_or_insecure(
    trusted_directory, flag_indices, pattern, monkeypatch
):
    def abort_startup(_):  # Replaces the step after the check, so that no port is opened.
        raise WorkerError("allowed")

    monkeypatch.setattr("feedline.cli.serve.Catalog.load", abort_startup)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    command = ["serve", str(SUPPORT_DIRECTORY / "pipelines.py"), "--host=0.0.0.0"]
    result = CliRunner().invoke(
        feedline,
        command
        + [[*list_worker_flags(trusted_directory), "--insecure"][index] for index in flag_indices],
    )
    assert re.search(pattern, result.output)


def test_errors_name_invalid_credential_files(trusted_directory, tmp_path):
    (tmp_path / "empty").touch()
    for overrides, pattern in [
        ({"token_file": tmp_path / "empty"}, "empty is empty"),
        ({"tls_ca": trusted_directory / "token"}, "token holds no certificate"),
        (
            {"tls_key": trusted_directory / "worker.key"},
            "not a certificate and its unencrypted key",
        ),
        ({"tls_ca": tmp_path / "absent"}, "absent cannot be read"),
    ]:
        credentials = Credentials(**get_client_files(trusted_directory) | overrides)
        with pytest.raises(ValueError, match=pattern):
            Loader("numbered", workers="localhost:1", batch_size=1, credentials=credentials)


def test_embedded_worker_socket_is_accessible_only_to_its_owner(monkeypatch):
    monkeypatch.setenv("FEEDLINE_TLS_SERVER_NAME", "meant.for.remote.workers.test")
    with Loader(fp.range(3).map(lambda index: {"id": index}), batch_size=3, processes=1) as loader:
        assert len(list_rows(loader)) == 3
        socket_path = Path(loader._embedded_worker.address.removeprefix("unix:"))
        assert socket_path.is_socket()
        assert stat.S_IMODE(socket_path.parent.stat().st_mode) == 0o700
