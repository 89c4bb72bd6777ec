"""The source and processor of tf_input.py, unchanged, on workers: feedline serve tf_workers.py"""

import tf_input
from feedline import pipeline as fp


def snippets(split: str) -> fp.Pipeline:
    """The examples of `split`: "train", shuffled and endless, or one epoch of "eval"."""
    paths = tf_input.list_files(split)
    examples = fp.from_tf_data(lambda shard, epoch: tf_input.make_source(paths[shard]), len(paths))
    if split == "train":
        examples = examples.shuffle().repeat()
    return examples.apply_tf_data(tf_input.make_processor(is_training=split == "train"))
