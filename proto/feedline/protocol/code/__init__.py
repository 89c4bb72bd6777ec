"""Digests of user code. Workers use it, and so do trainers that start an embedded worker."""
