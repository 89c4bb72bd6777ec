"""The order: which element of which block comes next.

Every host runs this over the same manifests and gets the same answer, so there is no coordinator.
An order is a tree of nodes. Nodes never change: the position in the stream is a cursor, a small
JSON value, and taking a + b elements leaves the same cursor as taking a and then b.
"""

from feedline.ordering.nodes import base
from feedline.ordering.nodes.base import (
    CORRUPT,
    MAX_EMPTY_EPOCHS,
    Cursor,
    Node,
    OrderContext,
    list_upcoming_windows,
)
from feedline.ordering.nodes.interleave import Mix, Mux
from feedline.ordering.nodes.rearrange import Bucket, Merge, Shuffle
from feedline.ordering.nodes.scan import Scan
from feedline.ordering.nodes.sequential import Batches, Concat, Repeat, Take

Order = Scan | Repeat | Concat | Take | Batches | Shuffle | Bucket | Merge | Mux | Mix
# msgspec looks up the type of `Node.inputs` in that module, which cannot import its subclasses.
vars(base)["Order"] = Order

__all__ = [
    "CORRUPT",
    "MAX_EMPTY_EPOCHS",
    "Batches",
    "Bucket",
    "Concat",
    "Cursor",
    "Merge",
    "Mix",
    "Mux",
    "Node",
    "Order",
    "OrderContext",
    "Repeat",
    "Scan",
    "Shuffle",
    "Take",
    "list_upcoming_windows",
]
