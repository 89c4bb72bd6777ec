"""The benchmark's command works, and its output checks and targets can fail."""

import json
import subprocess
import sys

import pytest

from harness import ROOT


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.cases import CASES

    return CASES


def test_target_is_compared_with_fastest_baseline(cases):
    from benchmarks import report

    rates = {"feedline": 30, "grain": 10, "grain-processes": 20}
    runs = {name: [{"rate": rate}] for name, rate in rates.items()}
    last_line = report.format_targets([(cases["buckets"], runs)]).splitlines()[-1]
    assert last_line == "| buckets | feedline / grain-processes | 1.50 | at least 2 | NO |"


def test_tls_is_compared_with_same_files_without_tls(cases):
    from benchmarks import report

    rates = {"feedline": 50, "feedline-jsonl": 80, "feedline-tls": 40}
    runs = {name: [{"rate": rate}] for name, rate in rates.items()}
    last_line = report.format_targets([(cases["bpe"], runs)]).splitlines()[-1]
    assert last_line == "| bpe | feedline-tls / feedline | 0.80 | at least 0.85 | NO |"


def test_output_check_detects_missing_batch(cases):
    from benchmarks.case import OutputMismatchError
    from benchmarks.transport import generate_batches

    case = cases["small"]
    assert case.check(case.entries[0], iter(generate_batches("small"))) == "same batches"
    with pytest.raises(OutputMismatchError):
        case.check(case.entries[0], iter(generate_batches("small")[1:]))


@pytest.mark.slow
def test_command_writes_output_checks_timings_and_chart(tmp_path):
    options = ["--systems=feedline", "--runs=1", "--seconds=0.2"]
    files = [f"--json={tmp_path / 'runs.json'}", f"--chart={tmp_path / 'chart.svg'}"]
    command = [sys.executable, "-m", "benchmarks", "small", "per_row", *options, *files]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "runs.json").read_text())
    assert results["per_row"]["outputs"] == {"feedline": "same rows"}
    assert results["small"]["runs"]["feedline"][0]["rate"] > 0
    assert "per_row" in (tmp_path / "chart.svg").read_text()
