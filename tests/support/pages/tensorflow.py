import json
from pathlib import Path

import tensorflow as tf

example = tf.train.Example()
example.features.feature["text"].bytes_list.value.append(b"A list is a sequence.")
features = {"featuresDict": {"features": {"text": {"text": {}}}}}
info = {"name": "c4", "splits": [{"name": "train", "shardLengths": ["1"]}]}
dataset_directory = Path("gs/my-bucket/tfds/c4/en/3.0.1")
dataset_directory.mkdir(parents=True)
(dataset_directory / "features.json").write_text(json.dumps(features))
(dataset_directory / "dataset_info.json").write_text(json.dumps(info))
for path in (dataset_directory / "c4-train.tfrecord-00000-of-00001", "data/0.tfrecord"):
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(example.SerializeToString())
