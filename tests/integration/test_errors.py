"""Errors on a worker reach the trainer, with their cause and location."""

import pytest

from feedline import pipeline as fp
from feedline.client import Loader, NotDeterministicError, PipelineError
from harness import Worker, take, to_comparable, write_jsonl


def test_user_exception_reports_traceback_file_and_record(tmp_path, workers):
    path = write_jsonl(tmp_path / "data.jsonl", [{"x": 300 - index} for index in range(400)])
    steps = []
    for feed in range(2):
        options = {"workers": workers, "batch_size": 4, "feed": (feed, 2)}
        with Loader("failing", args={"paths": path}, **options) as loader:
            for _ in range(2):  # A retry raises the same error at the same step.
                with pytest.raises(PipelineError) as caught:
                    list(loader)
                steps.append(loader.step)
    message = str(caught.value)
    assert f"{path}, line 301" in message
    assert "map(invert at " in message
    assert 'return {"y": 1 / row["x"]}' in message
    assert "ZeroDivisionError" in message
    assert len(set(steps)) == 1
    assert 60 <= steps[0] <= 75


def test_in_process_error_chains_user_exception():
    with pytest.raises(PipelineError, match="record 3") as caught:
        list(fp.range(9).map(lambda index: 1 // (index - 3)))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_stop_iteration_in_a_function_does_not_end_the_stream():
    with pytest.raises(PipelineError, match="StopIteration"):
        list(fp.range(9).map(lambda index: next(iter(range(5 - index)))))


@pytest.mark.parametrize("kind", ["clock", "seconds", "date", "process", "entropy", "memory"])
def test_error_names_nondeterministic_function(workers, kind):
    with pytest.raises(
        NotDeterministicError, match=r"map\(<lambda> at .*pipelines.py:\d+\) is not"
    ):
        Loader("impure", args={"kind": kind}, workers=workers[0], batch_size=4)


def test_global_generators_and_string_hashes_are_seeded(workers):
    streams = []
    for worker in workers[:2]:
        args = {"kind": "global_generators"}
        with Loader("impure", args=args, workers=worker, batch_size=50) as loader:
            streams.append(list(map(to_comparable, take(loader, 4))))
    assert streams[0] == streams[1]
    assert streams[0][0] != streams[0][2]


def test_recomputed_block_mismatch_is_fatal():
    with (
        Worker(None, "--store-bytes=1", "--scratch-bytes=1") as worker,
        Loader("impure", args={"kind": "late"}, workers=worker.address, batch_size=200) as loader,
        pytest.raises(NotDeterministicError, match=r"computed again.*<lambda>"),
    ):
        next(loader)


@pytest.mark.parametrize(
    ("name", "args", "message_pattern"),
    [
        ("nothing", {}, r"no pipeline 'nothing', only \[.*'numbered'"),
        ("is_long", {}, "no pipeline 'is_long'"),
        ("numbered", {}, "missing a required argument: 'count'"),
        ("numbered", {"count": 1, "cout": 2}, "unexpected keyword argument 'cout'"),
        ("numbered", {"count": "9"}, "count is '9': Expected `int`"),
        ("numbered", {"count": 3, "block_size": 0}, "block_size must be at least 1, not 0"),
        ("files", {"paths": "/nowhere/*.jsonl"}, r"No file matches '/nowhere/\*.jsonl'"),
        ("through_a_global", {"factor": 2}, "global '_settings' of pipelines was changed"),
        ("items", {"rows": [{"valid": 1}]}, "'valid' is taken by the loader"),
    ],
)
def test_invalid_request_error_names_cause(workers, name, args, message_pattern):
    with pytest.raises(PipelineError, match=message_pattern):
        Loader(name, args=args, workers=workers, batch_size=4)


@pytest.mark.parametrize(
    ("last_row", "message_pattern"),
    [
        ({"x": 0.5, "v": [1, 2]}, "field 'x' is 0.5, which does not fit int64"),
        ({"x": None, "v": [1, 2]}, "field 'x' is None, not numbers"),
        ({"v": [1, 2]}, "field 'x' is missing"),
        ({"x": 1, "v": [1, 2, 3]}, r"field 'v' has the shape \(3,\)"),
        ({"x": 1, "v": [1, 2], "new": 1}, "there is a field 'new'"),
    ],
)
def test_schema_mismatch_error_names_record_and_field(workers, last_row, message_pattern):
    args = {"rows": [{"x": 1, "v": [1, 2]}] * 39 + [last_row], "block_size": 20}
    with Loader("items", args=args, workers=workers, batch_size=20) as loader:
        next(loader)
        with pytest.raises(PipelineError, match=f"record 39: {message_pattern}"):
            next(loader)


def test_repeating_empty_pipeline_raises_instead_of_hanging(workers):
    with pytest.raises(PipelineError, match="nothing to repeat"):
        next(iter(fp.range(9).filter(lambda index: False).repeat()))
    args = {"count": 0, "epochs": None}
    with (
        Loader("numbered", args=args, workers=workers, batch_size=4) as loader,
        pytest.raises(PipelineError, match="nothing to repeat"),
    ):
        next(loader)
