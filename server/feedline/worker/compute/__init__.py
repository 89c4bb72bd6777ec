"""The processes that compute blocks, and the front process's connections to them."""
