"""Pipelines that use TensorFlow, imported at the top as users do."""

import os
import sys

import tensorflow as tf

from feedline import pipeline as fp


def make_shard(index, epoch):
    numbers = tf.data.Dataset.range(100 * index, 100 * index + 100).shuffle(100)
    return numbers.map(lambda n: {"n": n, "epoch": epoch, "source_noise": tf.random.uniform([])})


@tf.function
def double_value(value):
    return 2 * value


def augment_dataset(dataset):
    def add_noise(row):
        return {**row, "doubled": double_value(row["n"]), "operator_noise": tf.random.normal([3])}

    return dataset.map(add_noise, num_parallel_calls=8, deterministic=False)


def augmented() -> fp.Pipeline:
    return fp.from_tf_data(make_shard, 4).shuffle().repeat(2).apply_tf_data(augment_dataset)


def _describe_environment(row):
    return {
        "jax": "jax" in sys.modules,
        "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
        "threads": os.environ["TF_NUM_INTRAOP_THREADS"] + os.environ["TF_NUM_INTEROP_THREADS"],
        "no_probe": os.environ["NO_GCE_CHECK"],
    }


def environment() -> fp.Pipeline:
    has_jax_in_front = "jax" in sys.modules
    rows = fp.range(1).apply_tf_data(lambda dataset: dataset).map(_describe_environment)
    return rows.map(lambda row: {**row, "jax_in_front": has_jax_in_front})
