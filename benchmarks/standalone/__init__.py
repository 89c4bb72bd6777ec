"""Benchmarks without a peer. Each module's `generate_rows()` yields a table, header first."""
