"""Utilities that know nothing of pipelines: validation, hashing and serialization."""
