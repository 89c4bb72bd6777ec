"""Writes the text of prepare.py as TFRecords: the manual with label 0, and code with label 1."""

import json
from pathlib import Path

import tensorflow as tf

DATA_DIRECTORY = Path("data")

(DATA_DIRECTORY / "tfrecords").mkdir(exist_ok=True)
for shard in (DATA_DIRECTORY / "manual").iterdir():
    path = DATA_DIRECTORY / "tfrecords" / f"{shard.stem}.tfrecord"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for label, name in enumerate(["manual", "code"]):
            for line in (DATA_DIRECTORY / name / shard.name).read_text().splitlines():
                example = tf.train.Example()
                features = example.features.feature
                features["text"].bytes_list.value.append(json.loads(line)["text"].encode())
                features["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString(deterministic=True))
