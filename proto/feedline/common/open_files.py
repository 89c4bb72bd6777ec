"""The process's limit on open file descriptors."""

import resource


def raise_open_file_limit(desired_limit: int) -> int:
    """Raises the soft RLIMIT_NOFILE, which is often only 1,024. Never lowers it.

    Args:
        desired_limit: The number of descriptors that the caller may need.

    Returns:
        The number that the caller can rely on: `desired_limit`, or the hard limit if it is lower.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = resource.RLIM_INFINITY
    limit = desired_limit if hard_limit == unlimited else min(desired_limit, hard_limit)
    if soft_limit != unlimited and soft_limit < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return limit
