"""A worker: one gRPC front process, and a pool of processes that compute blocks."""
