"""How long a host should wait before it asks again for blocks that are not computed yet.

Every host requests every block. If each retried at once, a call would return only a block or two,
and with hundreds of hosts the calls would use the cores that computing the blocks needs.
"""

# Per other loader of the job. A call, and the fetch that follows it, cost the front process about
# a millisecond.
_MIN_SECONDS, _MAX_SECONDS = 0.001, 0.008


def compute_backoff_seconds(
    loader_count: int, missing_count: int, free_blocks: int, block_seconds: float
) -> float:
    """Returns the time to compute half of the missing blocks, clamped in proportion to the loaders.

    Args:
        loader_count: The number of loaders of the job.
        missing_count: The number of requested blocks that are not computed yet.
        free_blocks: The number of blocks that the store has capacity for. No more are computed.
        block_seconds: The interval at which the worker completes blocks.
    """
    if not missing_count:
        return 0
    other_loader_count = max(loader_count - 1, 0)
    seconds = min(missing_count, free_blocks) / 2 * block_seconds
    return min(max(seconds, _MIN_SECONDS * other_loader_count), _MAX_SECONDS * other_loader_count)
