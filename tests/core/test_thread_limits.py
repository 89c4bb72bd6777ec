"""Every interface runs a pipeline's functions with one thread."""

import json
import os
import threading

import pytest
import threadpoolctl

from feedline import pipeline as fp
from feedline.client import Loader
from harness import SUPPORT_DIRECTORY, list_rows, run_feedline, to_python
from thread_pipelines import described, get_thread_count


@pytest.fixture(autouse=True)
def three_threads():
    with threadpoolctl.threadpool_limits(3):
        yield


def test_in_process_rows_equal_a_workers_rows():
    with Loader(described(), batch_size=4, processes=1) as loader:
        expected = list_rows(loader)
    for name in ("thread_count", "product"):
        assert [to_python(row[name]) for row in described()] == [row[name] for row in expected]


def test_thread_count_is_restored_between_rows_and_after_an_error():
    rows = fp.range(4, block_size=2).map(get_thread_count)
    assert [(row, get_thread_count()) for row in rows] == [(1, 3)] * 4
    with pytest.raises(fp.PipelineError, match="ZeroDivisionError"):
        list(fp.range(1).map(lambda index: 1 // index))
    assert get_thread_count() == 3


def test_bucket_lengths_are_fitted_with_one_thread():
    thread_counts = set()

    def make_row(_):
        thread_counts.add(get_thread_count())
        return {"tokens": [1]}

    list(fp.range(2).map(make_row).bucket("tokens", 2, max_length=4))
    assert thread_counts == {1}


def test_thread_count_is_restored_after_overlapping_iteration_in_two_threads():
    second_started, first_done, second_rows = threading.Event(), threading.Event(), []

    def wait_for_first(_):
        second_started.set()
        return first_done.wait(60)

    def start_second(_):
        second.start()
        return second_started.wait(60)

    second = threading.Thread(target=lambda: second_rows.extend(fp.range(1).map(wait_for_first)))
    assert list(fp.range(1).map(start_second)) == [True]
    first_done.set()
    second.join()
    assert second_rows == [True]
    assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {3}


def test_inspect_traces_a_block_in_the_environment_of_a_compute_process():
    # With the workers' hash seed, only the other variables make the command restart itself.
    variables = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "2", "JAX_PLATFORMS": "tpu"}
    arguments = ("inspect", SUPPORT_DIRECTORY / "thread_pipelines.py", "--batch-size=2", "--json")
    report = json.loads(run_feedline(*arguments, env=os.environ | variables).stdout)
    assert [row["fields"]["thread_count"] for row in report["rows"]] == [1, 1]


@pytest.mark.slow
def test_pytorch_has_one_thread_in_functions_only():
    import torch

    original = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert list(fp.range(2).map(lambda _: torch.get_num_threads())) == [1, 1]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original)
