"""A tf.data input in AXLearn's style: a source, a processor and a batcher, on the trainer.

It does not depend on Feedline. Its rows are the bytes of a text, and whether the text is code.
"""

import tensorflow as tf

LENGTH = 128


def list_files(split):
    """Returns the sorted TFRecord paths of `split`, which is "train" or "eval"."""
    return sorted(tf.io.gfile.glob(f"data/tfrecords/{split}-*"))


def make_source(paths):
    """Returns a dataset of the parsed examples in `paths`."""
    features = {
        "text": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    return tf.data.TFRecordDataset(paths).map(lambda raw: tf.io.parse_single_example(raw, features))


def make_processor(is_training):
    """Returns a dataset function that encodes, filters and crops (at random if `is_training`)."""

    def encode_example(example):
        text = tf.strings.regex_replace(tf.strings.lower(example["text"]), r"\s+", " ")
        ids = tf.cast(tf.io.decode_raw(text, tf.uint8), tf.int32)
        return {"input_ids": ids, "label": example["label"]}

    def crop_example(example):
        ids = example["input_ids"]
        if is_training:
            ids = tf.image.random_crop(ids, [tf.minimum(tf.size(ids), LENGTH)])
        ids = tf.pad(ids, [[0, LENGTH]])[:LENGTH]
        return {**example, "input_ids": tf.ensure_shape(ids, [LENGTH])}

    def process_dataset(dataset):
        dataset = dataset.map(encode_example, num_parallel_calls=tf.data.AUTOTUNE)
        return dataset.filter(lambda example: tf.size(example["input_ids"]) >= 32).map(crop_example)

    return process_dataset


def make_batches(split, batch_size, feed_index=0, feed_count=1):
    """Returns the rows that feed `feed_index` of `feed_count` gets of each batch of `split`.

    `batch_size` is global. This sharding, shuffling, repeating and batching is the part that
    Feedline replaces.
    """
    dataset = make_source(list_files(split)).shard(feed_count, feed_index)
    if split == "train":
        dataset = dataset.shuffle(10_000).repeat()
    return make_processor(split == "train")(dataset).batch(batch_size // feed_count)
