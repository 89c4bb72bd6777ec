"""Decodes, resizes and flips images.

`decode`, `resize` and `flip` are the entry points. Each imports Numba and its compiled kernel at
first use, and falls back to libjpeg or NumPy if the kernel fails its self-check.

Pixels are computed in integers, so they are the same on every CPU. Kernels do not check bounds:
each one's docstring says what its caller must ensure.
"""
