"""Short runs of the programs in examples/, which check the claims of docs/examples.md."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import sentencepiece
from PIL import Image

from feedline.client import Loader
from harness import ROOT, Worker, join_batches, take, to_comparable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLES = ROOT / "examples"


def run_example(home, script, *arguments, host_count=None, **env):
    launcher = [EXAMPLES / "hosts.py", host_count] if host_count else []
    result = subprocess.run(
        [sys.executable, *map(str, [*launcher, EXAMPLES / script, *arguments])],
        cwd=home,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "NO_GCE_CHECK": "true", **env},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return result


def parse_log(result):
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def index_by_step(log, key):
    return {line["step"]: line[key] for line in log if key in line}


def read_records(home, pattern):
    files = home.glob(f"data/{pattern}")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    run_example(directory, "prepare.py")
    return directory


@pytest.fixture(scope="module")
def workers_flag(home):
    with Worker(EXAMPLES / "pipelines.py", cwd=home) as worker:
        yield f"--workers={worker.address}"


@pytest.fixture(scope="module")
def pretraining_log(home, workers_flag):
    """The log of a short run on one host, which leaves a checkpoint."""
    return parse_log(run_example(home, "language_model.py", workers_flag, "--steps=8"))


def test_killed_job_resumes_on_more_hosts_with_same_batches_and_losses(home):
    run_example(home, "recovery.py", "--steps=36")
    logs = json.loads((home / "recovery.json").read_text())
    baseline, killed, resumed = logs["undisturbed"], logs["killed"], logs["resumed"]

    assert max(index_by_step(baseline, "workers_lost").values()) == 0
    assert max(index_by_step(killed, "workers_lost").values()) > 0
    first_step, *_, last_step = index_by_step(resumed, "loss")
    assert 1 < first_step <= max(index_by_step(killed, "loss")) < last_step == 36

    data, losses, eval_losses = (
        index_by_step(baseline, key) for key in ("data", "loss", "eval_loss")
    )
    assert len(set(data.values())) == 36 and list(eval_losses) == [6, 12, 18, 24, 30, 36]
    assert losses[36] < losses[1] - 1 and eval_losses[36] < eval_losses[6] - 0.5
    for log in (killed + resumed, resumed + killed):  # Some steps are in both.
        assert index_by_step(log, "data") == data
        assert index_by_step(log, "loss") == pytest.approx(losses, abs=1e-4)
        assert index_by_step(log, "eval_loss") == pytest.approx(eval_losses, abs=1e-4)
    with Image.open(home / "recovery.png") as plot:
        assert plot.size == (800, 500)


def test_accumulated_gradients_equal_those_of_one_large_batch(home, workers_flag, pretraining_log):
    flags = ["--steps=8", "--checkpoints=whole", "--micro-batches=1", "--micro-batch-size=32"]
    large_batch_log = parse_log(run_example(home, "language_model.py", workers_flag, *flags))
    assert index_by_step(large_batch_log, "data") == index_by_step(pretraining_log, "data")
    for key in ("loss", "eval_loss"):
        assert index_by_step(large_batch_log, key) == pytest.approx(
            index_by_step(pretraining_log, key), abs=1e-4
        )


def test_fine_tuning_counts_only_answers_and_compiles_once_per_shape(
    home, workers_flag, pretraining_log
):
    result = run_example(home, "fine_tune.py", workers_flag, "--epochs=1", JAX_LOG_COMPILES="1")
    *steps, summary = parse_log(result)

    assert {tuple(step["shape"]) for step in steps} == {(16, 32), (16, 64), (16, 128)}
    for phase in ("tracing train_step", r"XLA compilation of jit\(train_step\)"):
        assert len(re.findall(f"Finished {phase} ", result.stderr)) == 3

    encode = sentencepiece.SentencePieceProcessor(str(home / "data/spiece.model")).encode
    pairs = read_records(home, "docstrings/train-*")
    lengths = [(len(encode(pair["prompt"])), len(encode(pair["answer"])) + 1) for pair in pairs]
    answer_lengths = [answer for prompt, answer in lengths if prompt + answer <= 128]
    assert sum(step["targets"] for step in steps) == sum(answer_lengths)
    assert summary["dropped"] == {"too_long": len(pairs) - len(answer_lengths)}

    losses = [step["loss"] for step in steps]
    assert losses[0] < pretraining_log[0]["loss"] - 0.1  # It starts from the checkpoint.
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.5


def test_the_classifier_counts_each_image_once_on_any_host_count(home, workers_flag):
    image_count = len(list(home.glob("data/digits/eval/*/*.png")))
    losses = []
    for host_count in (1, 2, 3):  # Three do not divide the batch, so every batch is padded.
        *steps, indices, score = parse_log(
            run_example(home, "classifier.py", workers_flag, "--epochs=4", host_count=host_count)
        )
        assert sorted(indices["right"] + indices["wrong"]) == list(range(image_count))
        assert score["images"] == image_count == 360 and score["accuracy"] > 0.9
        losses.append([step["loss"] for step in steps[:10]])
    assert losses[1:] == [pytest.approx(losses[0], abs=1e-4)] * 2


@pytest.fixture(scope="module")
def tf_worker_address(home):
    run_example(home, "tf_prepare.py")
    with Worker(EXAMPLES / "tf_workers.py", cwd=home) as worker:
        yield worker.address


def test_tf_data_code_gives_the_same_batches_on_workers(tf, home, tf_worker_address, monkeypatch):
    monkeypatch.chdir(home)
    make_batches = runpy.run_path(EXAMPLES / "tf_input.py")["make_batches"]
    local = list(make_batches("eval", 64).as_numpy_iterator())
    options = {"args": {"split": "eval"}, "workers": tf_worker_address, "batch_size": 64}
    feeds = []
    for feed in range(2):
        with Loader("snippets", feed=(feed, 2), **options) as loader:
            feeds.append(list(loader))
    remote = [join_batches(feed_batches) for feed_batches in zip(*feeds, strict=True)]
    unpadded = [{name: batch[name][batch["valid"]] for name in local[0]} for batch in remote]
    assert len(local) > 1 and list(map(to_comparable, unpadded)) == list(map(to_comparable, local))


def test_tf_data_random_crops_differ_across_epochs_and_match_across_runs(home, tf_worker_address):
    sources = read_records(home, "manual/train-*"), read_records(home, "code/train-*")
    row_counts = [
        sum(len(re.sub(rb"\s+", b" ", record["text"].encode())) >= 32 for record in records)
        for records in sources
    ]
    options = {
        "args": {"split": "train"},
        "workers": tf_worker_address,
        "batch_size": sum(row_counts),
    }
    with Loader("snippets", **options) as loader, Loader("snippets", **options) as second_loader:
        epochs = take(loader, 2)
        assert list(map(to_comparable, take(second_loader, 2))) == list(map(to_comparable, epochs))
    assert [np.bincount(epoch["label"]).tolist() for epoch in epochs] == [row_counts, row_counts]
    first, second = (Counter(map(bytes, epoch["input_ids"])) for epoch in epochs)
    assert (first - second).total() > sum(row_counts) / 4


def test_pytorch_trains_from_same_service_without_warnings(home, tf_worker_address):
    flags = {"PYTHONWARNINGS": "error", "PYTHONPROFILEIMPORTTIME": "1"}
    result = run_example(
        home, "torch_loop.py", f"--workers={tf_worker_address}", "--steps=100", **flags
    )
    assert parse_log(result)[-1]["accuracy"] > 0.75
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "torch" in imported and not {"jax", "tensorflow"} & imported
