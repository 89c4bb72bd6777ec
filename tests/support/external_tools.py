"""Helm, Prometheus and a Kubernetes API server from scripts/tools, all on loopback."""

import json
import os
import secrets
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
TOOLS, DEPLOY = ROOT / ".tools" / "bin", ROOT / "deploy"
CHART = DEPLOY / "chart"


def require_tools():
    """Skips the test, or fails it in CI, unless scripts/tools has run."""
    import pytest  # Imported here, because a benchmark uses this module without pytest.

    if not (TOOLS.parent / "installed").exists():
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip("The programs that this test runs are not installed. Run scripts/tools.")


def run_tool(name, *arguments, should_succeed=True, env=None, **run_options):
    """Runs the tool `name` with `arguments`, isolated from the user's kubeconfig.

    Returns stdout if `should_succeed`, else stderr, and asserts the matching exit status. `env`
    adds environment variables, and `run_options` go to `subprocess.run`.
    """
    env = {"PATH": os.defpath, "HOME": str(TOOLS.parent), "KUBECONFIG": os.devnull, **(env or {})}
    command = [TOOLS / name, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=env, **run_options
    )
    assert (result.returncode == 0) == should_succeed, result.stdout + result.stderr
    return result.stdout if should_succeed else result.stderr


def render_chart(*flags, **values):
    """Returns the objects of the release ml/loaders by kind, for Helm's `flags` and `values`."""
    values_json = json.dumps({"image": "feedline:1", **values})
    manifests = run_tool(
        "helm", "template", "loaders", CHART, "-n=ml", "--values=-", *flags, input=values_json
    )
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(manifests) if manifest}


def _find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def _run_daemon(directory, name, flags, check_ready):
    log_path = directory / f"{name}.log"
    command = [TOOLS / name, *(f"--{flag}={value}" for flag, value in flags.items())]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stderr=log_file, cwd=directory, env={}) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(OSError):
                    check_ready()
                    break
                is_starting = process.poll() is None and time.monotonic() < deadline
                assert is_starting, f"{name} did not start: {log_path.read_text()[-2000:]}"
                time.sleep(0.2)
            yield
        finally:
            process.kill()


def _send_request(url, body=None, headers=None, context=None, method=None):
    request = urllib.request.Request(url, body, headers or {}, method=method)
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=30) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        with error:
            raise OSError(f"{error.code}: {error.read().decode()}") from None


@contextmanager
def run_prometheus(directory, targets, interval="1s"):
    """Runs Prometheus in `directory`, scraping `targets` every `interval` as ml/loaders.

    Yields a function that returns the sample values of a PromQL expression.
    """
    job = {"job_name": "feedline/ml/loaders", "static_configs": [{"targets": targets}]}
    config = {"global": {"scrape_interval": interval}, "scrape_configs": [job]}
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{_find_free_ports(1)[0]}"
    flags = {
        "config.file": "prometheus.yaml",
        "web.listen-address": address,
        "web.external-url": f"http://{address}",
    }

    def run_query(expression):
        reply = _send_request(
            f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        )
        return [float(sample["value"][1]) for sample in json.loads(reply)["data"]["result"]]

    with _run_daemon(
        directory, "prometheus", flags, lambda: _send_request(f"http://{address}/-/ready")
    ):
        yield run_query


class Cluster:
    """An API server with no nodes and no controllers: it validates, admits and stores."""

    def __init__(self, directory, port):
        self._directory, self._url = directory, f"https://127.0.0.1:{port}"
        self._token, self._ca = secrets.token_hex(16), directory / "apiserver.crt"
        (directory / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        server = {"server": self._url, "certificate-authority": str(self._ca)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (directory / "kubeconfig").write_text(yaml.safe_dump(config))

    def request(self, path, payload=None, method=None):
        """Sends `payload` to the API `path` with `method`, and returns the decoded response.

        Raises OSError for an HTTP error status.
        """
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        body = payload and json.dumps(payload).encode()
        tls = ssl.create_default_context(cafile=self._ca)
        reply = _send_request(self._url + path, body, headers, tls, method)
        return json.loads(reply) if reply.startswith(b"{") else reply

    def run_helm(self, *arguments, **options):
        """Calls `run_tool` for Helm with `arguments` and `options`, against this cluster."""
        env = {"KUBECONFIG": str(self._directory / "kubeconfig"), "HOME": str(self._directory)}
        return run_tool("helm", "--namespace=ml", *arguments, env=env, **options)


@contextmanager
def run_kubernetes(directory):
    """Runs etcd and an API server in `directory`, and yields their Cluster."""
    port, *etcd_ports = _find_free_ports(3)
    client_url, peer_url = (f"http://127.0.0.1:{etcd_port}" for etcd_port in etcd_ports)
    etcd_flags = {
        "listen-client-urls": client_url,
        "advertise-client-urls": client_url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
    }
    api_flags = {
        "etcd-servers": client_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "external-hostname": "localhost",
        "secure-port": port,
        "endpoint-reconciler-type": "none",  # The default rejects a loopback address.
        "service-cluster-ip-range": "10.96.0.0/24",
        "cert-dir": ".",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": "apiserver.key",
        "service-account-signing-key-file": "apiserver.key",
    }
    cluster = Cluster(directory, port)
    with (
        _run_daemon(directory, "etcd", etcd_flags, lambda: _send_request(f"{client_url}/health")),
        _run_daemon(directory, "kube-apiserver", api_flags, lambda: cluster.request("/readyz")),
    ):
        yield cluster
