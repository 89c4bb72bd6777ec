import json
import math
import re
import urllib.request
from pathlib import Path

import prometheus_client
import pytest
import yaml

from external_tools import DEPLOY, render_chart, require_tools, run_prometheus, run_tool
from feedline.client import Loader
from harness import ROOT, Worker, take, wait_until

pytestmark = pytest.mark.slow

KEDA = {"mode": "keda", "prometheus": "http://prometheus:9090"}


@pytest.fixture(scope="module")
def objects():
    require_tools()
    return render_chart("--api-versions=monitoring.coreos.com/v1", autoscaling=KEDA)


def get_demand_query(objects):
    return objects["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"]


def test_each_alert_fires_only_on_its_condition(objects):
    run_tool("promtool", "test", "rules", ROOT / "tests/deploy/alerts.yaml")
    (cases,) = yaml.safe_load((ROOT / "tests/deploy/alerts.yaml").read_text())["tests"]
    fired = {case["alertname"] for case in cases["alert_rule_test"] if "exp_alerts" in case}
    rules = objects["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert fired == {rule["alert"] for rule in rules}


@pytest.mark.parametrize(
    ("busy_rate", "wait_rate", "report_rate", "demand"),
    [(2, 0, 1, 1), (4, 0.5, 1, 4), (4, 1, 1, 8), (0, 1, 1, 0), (0, 0, 0, 0)],
)
def test_demand_query_returns_required_worker_count(
    objects, busy_rate, wait_rate, report_rate, demand, tmp_path
):
    """Two workers of four processes."""
    rates = {
        "busy_seconds": busy_rate,
        "trainer_wait_seconds": wait_rate,
        "trainer_seconds": report_rate,
    }
    values = {f"{name}_total": f"0+{15 * rate}x20" for name, rate in rates.items()}
    series = [
        {
            "series": f'feedline_worker_{name}{{job="feedline/ml/loaders",pod="{pod}"}}',
            "values": text,
        }
        for name, text in {**values, "processes": "4+0x20"}.items()
        for pod in "ab"
    ]
    expected = {
        "expr": get_demand_query(objects),
        "eval_time": "4m",
        "exp_samples": [{"value": demand}],
    }
    case = {"interval": "15s", "input_series": series, "promql_expr_test": [expected]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    run_tool("promtool", "test", "rules", tmp_path / "test.yaml")


def test_every_query_returns_data_in_live_run(objects, corpus, tmp_path):
    (dashboard,) = objects["ConfigMap"]["data"].values()
    queries = [
        target["expr"].replace("$__rate_interval", "1m")
        for panel in json.loads(dashboard)["panels"]
        for target in panel["targets"]
    ]
    # An alert that is not firing returns no samples, so its threshold or absent() is removed.
    for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]:
        match = re.fullmatch(r"(.*) [<>] [\d.]+|absent\((.*)\)", rule["expr"])
        queries.append(match[1] or match[2])
    queries.append(get_demand_query(objects))

    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    args = {"directory": corpus, "epochs": None}
    with (
        server,
        Worker() as worker,
        Loader(
            "text", args=args, workers=worker.address, batch_size=64, prefetch_bytes=1
        ) as loader,
    ):
        metrics_urls = [worker.metrics_url, f"http://127.0.0.1:{server.server_port}/metrics"]
        with run_prometheus(tmp_path, [url.split("/")[2] for url in metrics_urls]) as run_query:

            def have_all_queries_returned_data():
                take(loader, 20)
                queries[:] = [
                    text for text in queries if not any(map(math.isfinite, run_query(text)))
                ]
                return not queries

            try:
                wait_until(have_all_queries_returned_data, 90)
            finally:
                print("Without data:", queries)
        for url in metrics_urls:
            with urllib.request.urlopen(url, timeout=10) as reply:
                lines = [line for line in reply.read().decode().splitlines() if "feedline_" in line]
            run_tool("promtool", "check", "metrics", input="\n".join(lines) + "\n")
        server.shutdown()


def test_compose_file_is_valid_and_publishes_on_loopback_only(objects, tmp_path):
    compose = ("--file", DEPLOY / "compose" / "compose.yaml", "config", "--format=json")
    config = run_tool("docker-compose", *compose, env={"APP": str(tmp_path)})
    services = json.loads(config)["services"]
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])
        assert all(Path(volume["source"]).exists() for volume in service["volumes"])
    for volume in services["prometheus"]["volumes"]:
        (tmp_path / Path(volume["target"]).name).write_text(Path(volume["source"]).read_text())
    assert "6 rules found" in run_tool("promtool", "check", "config", tmp_path / "prometheus.yml")
