"""tf.data code as a source and as a stage, and a Loader as a tf.data.Dataset."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from harness import SUPPORT_DIRECTORY, Worker, list_rows, to_python, write_jsonl

slow = pytest.mark.slow


def test_importing_feedline_loads_no_heavy_library():
    code = (
        "import sys, feedline.client\n"
        "assert not {'tensorflow', 'pyarrow'} & {*sys.modules}\n"
        "import feedline.worker.server\n"
        "assert not {'tensorflow', 'jax', 'simplejpeg'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_finding_tensorflow_without_importing_it_leaves_the_environment_unchanged():
    code = (
        "import importlib.util, os; from feedline.worker.compute import tf_limits\n"
        "before = dict(os.environ); tf_limits.confine_tensorflow()\n"
        "importlib.util.find_spec('tensorflow')\n"
        "assert os.environ == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_tensorflow_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "feedline.backends.tf_data", raising=False)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[tensorflow\]"'):
        list(fp.range(3).apply_tf_data(lambda dataset: dataset))


@slow
def test_workers_produce_the_local_stream_without_jax_or_a_gpu(tf):
    from tf_pipelines import augmented

    expected = to_python(list(augmented()))
    assert sorted(row["doubled"] for row in expected) == sorted(2 * list(range(0, 800, 2)))
    assert len({(row["source_noise"], *row["operator_noise"]) for row in expected}) == 800
    assert len({row["operator_noise"][0] for row in expected}) > 790
    # The worker must set these by itself, before TensorFlow is imported.
    env = {name: value for name, value in os.environ.items() if name != "NO_GCE_CHECK"}
    with Worker(SUPPORT_DIRECTORY / "tf_pipelines.py", processes=2, env=env) as worker:
        with Loader("augmented", workers=worker.address, batch_size=32) as loader:
            assert list_rows(loader) == expected
        with Loader("environment", workers=worker.address, batch_size=1) as loader:
            assert list_rows(loader) == [
                {
                    "jax": False,
                    "jax_in_front": False,
                    "gpus": "",
                    "threads": "11",
                    "no_probe": "true",
                }
            ]


@slow
def test_maxtext_style_preprocessing_runs_unchanged(tf, tmp_path):
    def preprocess_text(dataset):
        dataset = dataset.map(lambda row: {"ids": tf.strings.unicode_decode(row["text"], "UTF-8")})
        dataset = dataset.filter(lambda row: tf.size(row["ids"]) > 0)
        dataset = dataset.map(
            lambda row: tf.RaggedTensor.from_row_starts(
                row["ids"], tf.range(0, tf.size(row["ids"]), 4)
            )
        )
        return dataset.unbatch().map(lambda ids: {"inputs": ids, "targets": ids[1:]})

    texts = ["aé" * (index % 7) for index in range(300)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    expected = preprocess_text(tf.data.Dataset.from_tensor_slices({"text": texts}))
    actual = fp.read_jsonl(path, block_bytes=2000).apply_tf_data(preprocess_text)
    assert to_python(list(actual)) == to_python(list(expected.as_numpy_iterator()))


@slow
@pytest.mark.parametrize("is_batched", [True, False])
def test_rows_keep_their_values_and_types_through_tensorflow(tf, is_batched):
    rows = [
        {
            "text": b"x" * index,
            "ids": np.arange(index, dtype=np.int32),
            "nested": {
                "pair": (np.float32(index), index % 2 == 0),
                "fixed": np.full((2, 2), index, np.uint8),
            },
            **({} if is_batched else {"words": [b"w"] * index, "points": np.ones((index, 2))}),
        }
        for index in range(4)
    ]
    actual = list(fp.from_items(rows).apply_tf_data(lambda dataset: dataset))
    assert to_python(actual) == to_python(rows)
    assert (actual[1]["ids"].dtype, actual[1]["nested"]["fixed"].dtype) == (np.int32, np.uint8)


@slow
def test_steps_that_span_rows_need_per_block(tf):
    numbers = fp.range(10, block_size=5)
    with pytest.raises(fp.PipelineError, match=r"uses Batch.*per_block=True"):
        list(numbers.apply_tf_data(lambda dataset: dataset.batch(2)))
    actual = numbers.apply_tf_data(lambda dataset: dataset.batch(2), per_block=True)
    assert to_python(list(actual)) == [[0, 1], [2, 3], [4], [5, 6], [7, 8], [9]]


@slow
def test_invalid_datasets_raise_specific_errors(tf, monkeypatch):
    monkeypatch.setattr("feedline.backends.tf_data.MAX_ROWS", 1000)
    traced_once = tf.function(lambda: tf.random.uniform([]))
    functions_by_message = {
        "is infinite": lambda dataset: dataset.repeat(),
        "limit of one block": lambda dataset: dataset.filter(lambda n: n >= 0).repeat(10**9),
        "must return a tf.data.Dataset": lambda dataset: [],
        "Remove its @tf.function": lambda dataset: dataset.map(lambda n: traced_once()),
        "(?s)block 1.*division by zero": lambda dataset: dataset.map(lambda n: 1 // (n - 7)),
    }
    for message, function in functions_by_message.items():
        with pytest.raises(fp.PipelineError, match=message):
            list(fp.range(10, block_size=5).apply_tf_data(function, per_block=True))
    with pytest.raises(fp.PipelineError, match=r"shard 0, failed.*is infinite"):
        list(fp.from_tf_data(lambda shard, epoch: tf.data.Dataset.range(1).repeat(), 1))


@slow
def test_only_a_stage_without_a_seed_can_be_cached(tf, tmp_path):
    def run_cached(function, **options):
        stage = fp.range(3).apply_tf_data(lambda dataset: dataset.map(function), **options)
        return list(stage.cache(tmp_path))

    assert (
        run_cached(lambda n: n + 1, seed=None)
        == run_cached(lambda n: n + 1, seed=None)
        == [1, 2, 3]
    )
    with pytest.raises(fp.PipelineError, match="draws new random numbers"):
        run_cached(lambda n: n + 1)
    with pytest.raises(fp.PipelineError, match="require a seed"):
        run_cached(lambda n: tf.random.uniform([]), seed=None)
    assert tf.random.uniform([]) < 1  # The caller's own process may still draw without a seed.


@slow
def test_a_loader_is_a_dataset_that_keeps_its_state_exact(tf):
    rows = [
        {"text": f"é{index}", "ids": np.arange(index), "nested": {"n": index}}
        for index in range(10)
    ]
    with Loader(fp.from_items(rows), batch_size=4, processes=1) as loader:
        dataset = loader.as_tf_dataset()
        assert dataset.element_spec["nested"]["n"] == tf.TensorSpec([4], tf.int64)
        assert dataset.element_spec["ids"] == tf.RaggedTensorSpec([4, None], tf.int64, 1)
        first = next(mapped := iter(dataset.map(lambda batch: batch)))
        time.sleep(0.5)  # Lets any TensorFlow thread prefetch.
        del mapped
        assert loader.step == 1
        assert first["ids"].to_list() == [[], [0], [0, 1], [0, 1, 2]]
        assert first["text"][3] == "é3"
        assert [batch["valid"].numpy().sum() for batch in dataset] == [4, 2]
        assert [batch["valid"].numpy().sum() for batch in dataset] == [4, 4, 2]


@slow
def test_a_dataset_of_buckets_has_unknown_dimensions(tf):
    rows = fp.from_items([{"ids": np.arange(1 + index % 8)} for index in range(16)])
    with Loader(rows.bucket("ids", 4, lengths=[4, 8]), batch_size=None, processes=1) as loader:
        dataset = loader.as_tf_dataset()
        assert dataset.element_spec["ids"].shape.as_list() == [4, None]
        assert sorted(batch["ids"].shape[1] for batch in dataset) == [4, 4, 8, 8]
