"""What to write instead of the methods that people know from other loaders."""

_BY_ADVICE = {
    "Leave it out: the Loader prefetches, and workers compute in parallel.": (
        "prefetch",
        "mp_prefetch",
        "pin_memory",
    ),
    "Leave it out: give each host's Loader a sharding or a feed, and it gets its own rows.": (
        "shard",
        "sharding_filter",
    ),
    "Leave it out: a pipeline can be looped over, or given to a Loader.": (
        "as_numpy_iterator",
        "to_iter_dataset",
    ),
    "Use loader.skip(batches), or loader.set_state(state).": ("skip",),
    "Use shuffle(), which draws on many files at once, or fp.from_shards.": ("interleave",),
    "Use pad(key, length), or bucket(key, batch_size, max_length=).": (
        "padded_batch",
        "bucket_by_sequence_length",
    ),
    "Give seed= to shuffle and to random_map.": ("seed",),
    "Use concat.": ("concatenate",),
}
HINTS = {name: advice for advice, names in _BY_ADVICE.items() for name in names}
