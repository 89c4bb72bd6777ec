"""Disables gRPC's fork handlers. This module must be imported before gRPC is first used."""

import os

# The handlers restart gRPC's threads in the child, and intermittently abort the child if the parent
# had RPCs in flight, as a loader always has. Without them, a child is safe as long as it does not
# use gRPC itself.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
