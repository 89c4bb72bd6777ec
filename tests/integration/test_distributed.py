"""Real jax.distributed processes, with two CPU devices each."""

import json
import os
import socket
import subprocess
import sys

import pytest

import pipelines
from harness import SUPPORT_DIRECTORY, list_rows, take, to_python

LAYOUTS = ["data", "model across hosts", "permuted", "sequence"]


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def hosts(request, corpus, workers, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    script, host_count = SUPPORT_DIRECTORY / "distributed_host.py", request.param
    report_paths = [tmp_path_factory.mktemp("host") / "results.json" for _ in range(host_count)]
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                *map(str, [script, port, index, host_count, report_path, corpus, *workers]),
            ],
            env={**os.environ, "JAX_NUM_CPU_DEVICES": "2"},
        )
        for index, report_path in enumerate(report_paths)
    ]
    try:
        assert [process.wait(150) for process in processes] == [0] * host_count
    finally:
        for process in processes:
            process.kill()
    return [json.loads(report_path.read_text()) for report_path in report_paths]


def list_result_ids(result):
    return [row["id"] for row in list_rows(result["batches"])]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_host_has_in_process_stream_and_same_state(hosts, corpus, layout):
    expected = to_python(take(pipelines.text(str(corpus)), 32))
    for host in hosts:
        assert list_rows(host[f"text, {layout}"]["batches"]) == expected
        assert host[f"text, {layout}"]["state"] == hosts[0]["text, data"]["state"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_host_fetches_only_rows_of_its_devices(hosts, layout):
    expected_row_count = {"model across hosts": 32, "sequence": 16}.get(layout, 32 // len(hosts))
    for host in hosts:
        assert list_result_ids(host[f"rows, {layout}"]) == list(range(1, 33))
        assert host[f"rows, {layout}"]["fetched"] == expected_row_count


@pytest.mark.parametrize("record_count", [0, 1, 3])
def test_evaluation_ends_on_all_hosts_together(hosts, record_count):
    for host in hosts:
        assert list_result_ids(host[f"eval, {record_count}"]) == list(range(1, record_count + 1))
        assert len(host[f"eval, {record_count}"]["batches"]) == (record_count + 1) // 2


def test_permuted_logical_feeds_and_padding_feeds_preserve_rows(hosts):
    assert all(list_result_ids(host["feeds"]) == [1, 2, 3, 4, 5] for host in hosts)
    assert [host["feeds"]["fetched"] for host in hosts] == [2, *[0] * (len(hosts) - 2), 3]


def test_host_without_mesh_devices_takes_same_step_count(hosts):
    assert hosts[0]["partial mesh"] == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    assert all(host["partial mesh"] == [[], []] for host in hosts[1:])
