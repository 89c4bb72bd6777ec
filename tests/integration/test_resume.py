"""A state restores on any hosts and workers, at a cost that does not grow with the step."""

import json
import shutil

import pytest

import pipelines
from feedline import pipeline as fp
from feedline.client import Loader, StateError
from harness import Worker, join_batches, list_rows, take, to_comparable, write_jsonl


@pytest.fixture(scope="module")
def args(corpus):
    return {"directory": str(corpus), "length": 512}


def round_trip_json(state):
    return json.loads(json.dumps(state, sort_keys=True))


def test_resume_at_every_step_yields_remaining_batches(args, workers):
    options = {"args": args, "workers": workers, "batch_size": 32}
    with Loader("text", **options) as loader:
        states, batches = [loader.get_state()], []
        for batch in loader:
            batches.append(to_comparable(batch))
            states.append(round_trip_json(loader.get_state()))
        assert len(batches) > 20
        assert max(len(json.dumps(state)) for state in states) < 600
        for step, state in enumerate(states):
            with Loader("text", **options) as restored:
                restored.set_state(state)
                assert restored.step == step
                assert list(map(to_comparable, restored)) == batches[step:]


@pytest.mark.parametrize(("batch_size", "feed_count"), [(8, 4), (6, 3), (5, 1)])
def test_resume_with_different_host_count_and_batch_size(args, workers, batch_size, feed_count):
    states = []
    for feed in range(2):
        with Loader("text", args=args, workers=workers, batch_size=8, feed=(feed, 2)) as loader:
            take(loader, 37)
            states.append(round_trip_json(loader.get_state()))
    assert states[0] == states[1]
    streams = []
    for feed in range(feed_count):
        options = {"workers": workers[0], "batch_size": batch_size, "feed": (feed, feed_count)}
        with Loader("text", args=args, **options) as loader:
            loader.set_state(states[0])
            streams.append(take(loader, 30))
    rows = take(pipelines.text(**args), 8 * 37 + 30 * batch_size)[8 * 37 :]
    expected = [{name: leaf.tolist() for name, leaf in row.items()} for row in rows]
    assert list_rows(map(join_batches, zip(*streams, strict=True))) == expected


def test_remote_state_resumes_on_embedded_worker_with_moved_files(args, workers, tmp_path):
    with Loader("text", args=args, workers=workers, batch_size=4) as loader:
        take(loader, 5)
        state, next_batch = loader.get_state(), to_comparable(next(loader))
    moved = shutil.copytree(args["directory"], tmp_path / "moved", copy_function=shutil.copy)
    with Loader(pipelines.text(str(moved), length=512), batch_size=4) as loader:
        loader.set_state(state)
        assert to_comparable(next(loader)) == next_batch


@pytest.mark.slow
def test_resuming_late_reads_no_more_than_resuming_early(tmp_path):
    log = tmp_path / "log"
    options = {"args": {"log": str(log), "count": 4000}, "batch_size": 16}
    with Worker() as worker, Loader("logged", workers=worker.address, **options) as loader:
        loader.skip(2)
        early = loader.get_state()
        loader.skip(398)
        late = loader.get_state()

    def list_read_offsets(state):
        # A new worker, so that the log has no blocks that were prefetched for another loader.
        with (
            Worker() as worker,
            Loader("logged", workers=worker.address, prefetch_bytes=1, **options) as loader,
        ):
            log.write_text("")
            loader.set_state(state)
            first_id = int(next(loader)["id"][0])
        return [(int(line) - first_id) % 4000 for line in log.read_text().split()]

    for state in (early, late):
        # Only the block at the saved position and the prefetched blocks after it are read.
        assert all(distance < 700 or distance > 4000 - 8 for distance in list_read_offsets(state))
    assert late["position"]["epoch"] == 2


def test_skip_and_reset_set_step_and_position(args, workers):
    with Loader("text", args=args, workers=workers, batch_size=16) as loader:
        batches = list(map(to_comparable, loader))
        loader.reset()
        assert (loader.step, to_comparable(next(loader))) == (0, batches[0])
        loader.skip(30)
        assert (loader.step, to_comparable(next(loader))) == (31, batches[31])
        loader.skip(10**9)
        assert (loader.step, list(loader)) == (len(batches), [])


def test_changed_stream_is_rejected_with_reason(tmp_path, workers):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": index} for index in range(40)])

    def open_loader(**args):
        return Loader("files", args={"paths": path, **args}, workers=workers, batch_size=4)

    with open_loader(seed=1) as loader:
        take(loader, 3)
        state = loader.get_state()
    with open_loader(seed=2) as loader:
        with pytest.raises(StateError, match=r"another shuffle.*allow=\['order'\]"):
            loader.set_state(state)
        assert loader.step == 0
    with open_loader(seed=1, block_bytes=100) as loader, pytest.raises(StateError, match="blocks"):
        loader.set_state(state)
    write_jsonl(tmp_path / "a.jsonl", [{"id": index + 1} for index in range(40)])
    with open_loader(seed=1) as loader:
        with pytest.raises(StateError, match="other files or records"):
            loader.set_state(state)
        loader.set_state(state, allow="data")
        assert len(list(loader)) == 7


def test_changed_code_is_rejected():
    def make_scaled_rows(factor):
        return fp.range(20).map(lambda index: {"x": index * factor})

    with Loader(make_scaled_rows(2), batch_size=4) as loader:
        next(loader)
        state = loader.get_state()
    with Loader(make_scaled_rows(3), batch_size=4) as loader:
        with pytest.raises(StateError, match="other functions, or they use other values"):
            loader.set_state(state)
        loader.set_state(state, allow=["build"])
        assert next(loader)["x"].tolist() == [12, 15, 18, 21]


def test_corrupt_or_foreign_state_is_rejected(workers):
    with Loader("numbered", args={"count": 20}, workers=workers, batch_size=4) as loader:
        state = loader.get_state()
        for invalid_state, message_pattern in [
            ({**state, "step": 3}, "damaged"),
            ({key: value for key, value in state.items() if key != "position"}, "damaged"),
            ({**state, "feedline_state": 99}, "format 99"),
            ({"next_index": 4}, "not a value from get_state"),
            (json.dumps(state), "not a value from get_state"),
        ]:
            with pytest.raises(StateError, match=message_pattern):
                loader.set_state(invalid_state)
        with pytest.raises(ValueError, match="'everything'"):
            loader.set_state(state, allow="everything")
