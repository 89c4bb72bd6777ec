"""Faults, stalls and leaks on real processes: `python -m benchmarks.chaos --help`."""
