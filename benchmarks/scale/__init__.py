"""Many hosts on many workers, measured and simulated: `python -m benchmarks.scale --help`."""
