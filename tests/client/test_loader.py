"""The Loader's contract."""

import gc
import subprocess
import sys
import threading
import time

import ml_dtypes
import numpy as np
import psutil
import pytest

from feedline import pipeline as fp
from feedline.client import Loader, PipelineError, Spec
from harness import list_rows, take, to_python, wait_until


def open_numbered_loader(workers, count=10, **options):
    return Loader("numbered", args={"count": count}, workers=workers, batch_size=4, **options)


def test_iteration_continues_across_loops_until_reset(workers):
    with open_numbered_loader(workers) as loader:
        for batch in loader:
            assert batch["id"].tolist() == [1, 2, 3, 4]
            break
        assert [batch["id"].tolist() for batch in loader] == [[5, 6, 7, 8], [9, 10, 0, 0]]
        assert next(loader, None) is None
        with pytest.raises(RuntimeError, match=r"ended at step 3.*reset\(\)"):
            iter(loader)
        loader.reset()
        assert len(list(loader)) == 3
        stats = loader.stats()
    assert (stats.batches, stats.rows, stats.padding_rows) == (6, 20, 4)
    assert loader.get_state()["step"] == 3
    with pytest.raises(RuntimeError, match="closed"):
        next(loader)


def test_prefetching_respects_prefetch_bytes_and_does_not_advance_the_state(workers):
    args = {"count": 4000, "row_bytes": 10_000, "block_size": 20}
    with Loader(
        "large", args=args, workers=workers, batch_size=4, prefetch_bytes=2 << 20
    ) as loader:
        next(loader)
        wait_until(lambda: loader.stats().fetched_bytes > 1 << 20)
        time.sleep(0.5)  # An unbounded loader would exceed the limit in this time.
        assert loader.stats().fetched_bytes < 3 << 20
        assert loader.get_state()["position"]["offset"] == 4


def test_element_spec_matches_the_batch(workers):
    with open_numbered_loader(workers, feed=(1, 2)) as loader:
        spec, batch = loader.element_spec, next(loader)
    assert spec == {name: Spec(leaf.shape, leaf.dtype) for name, leaf in batch.items()}
    assert spec["x"] == Spec((2, 4), np.dtype("float32"))


def test_all_leaf_types_round_trip():
    def make_row(index):
        return {
            "nested": {"pair": (index, index / 2), "flag": index % 2 == 0},
            "half": np.full((2, 3), index, ml_dtypes.bfloat16)[:, ::2],
            "small": np.int8(-index),
            "huge": np.uint64(2**63 + index if index < 16 else 70_000 * index),
            "empty": np.zeros((0, 3), np.float32),
            "ragged": np.arange(index) * 300 ** (index % 4),
            "text": "é" * index,
            "raw": bytes([index, 0]),
            "maybe": None if index % 3 else [index, {"a": np.ones(2)}],
        }

    with Loader(fp.range(40, block_size=16).map(make_row).shuffle(), batch_size=7) as loader:
        batches = list(loader)
    assert sorted(list_rows(batches), key=lambda row: -row["small"]) == to_python(
        list(map(make_row, range(40)))
    )
    last_batch = batches[-1]
    dtypes = [last_batch[name].dtype for name in ("half", "small", "huge")]
    assert dtypes == ["bfloat16", "int8", "uint64"]
    padding_row = {name: last_batch[name][-1] for name in ("text", "raw", "ragged")}
    assert (padding_row["text"], padding_row["raw"], len(padding_row["ragged"])) == ("", b"", 0)


def test_mutating_a_batch_does_not_affect_other_batches(corpus, workers):
    options = {"args": {"directory": str(corpus)}, "workers": workers, "batch_size": 4}
    with Loader("text", **options) as loader:
        expected_batches = to_python(take(loader, 5))
        loader.reset()
        for expected in expected_batches:
            for name, leaf in next(loader).items():
                assert leaf.tolist() == expected[name]
                leaf[...] = 1


def test_garbage_collected_loader_leaks_no_process_or_thread():
    children, threads = psutil.Process().children(recursive=True), set(threading.enumerate())
    loader = Loader(fp.range(10**6), batch_size=4, processes=1)
    assert next(loader)["value"].tolist() == [0, 1, 2, 3]
    del loader
    gc.collect()
    wait_until(lambda: psutil.Process().children(recursive=True) == children)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_script_without_main_guard_gets_a_traceback_into_its_code(tmp_path):
    (tmp_path / "train.py").write_text(
        "from feedline import pipeline as fp\n"
        "from feedline.client import Loader\n"
        "def invert_value(index):\n"
        "    return 1 / (index - 300)\n"
        "for batch in Loader(fp.range(400).map(invert_value), batch_size=256):\n"
        "    print(len(batch['value']))\n"
    )
    result = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "256\n"
    assert 'train.py", line 4, in invert_value\n    return 1 / (index - 300)' in result.stderr


@pytest.mark.parametrize(
    ("pipeline", "options", "message"),
    [
        ("train", {}, "give workers="),
        ("train", {"workers": "loaders"}, "must be 'host:port'"),
        (fp.range(1), {"workers": "127.0.0.1:1"}, "no code crosses the network"),
        (fp.range, {}, "Call it"),
        (fp.range(1), {"timeout": 0}, "timeout must be"),
        (fp.range(1), {"timeout": None}, "timeout must be"),
        ("name", {"workers": 7070}, "workers must be 'host:port'"),
        ("name", {"workers": "localhost:1,localhost:2"}, "workers must be 'host:port'"),
        ("name", {"workers": "localhost:1", "args": [1]}, "args must be a dict"),
        ("train", {"workers": "127.0.0.1:1", "args": {"a": object()}}, "args must hold JSON"),
    ],
)
def test_invalid_arguments_are_rejected(pipeline, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(pipeline, batch_size=1, **options)


def test_unpicklable_object_is_named_in_the_error():
    lock = threading.Lock()
    with pytest.raises(PipelineError, match=r"cannot be handed.*lock"):
        Loader(fp.range(1).map(lambda index: lock.locked()), batch_size=1)
