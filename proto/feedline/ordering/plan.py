"""What a worker tells hosts about a pipeline when they open it."""

import msgspec

from feedline.common.hashing import digest_bytes
from feedline.ordering.buckets import Shape
from feedline.ordering.nodes import Order
from feedline.ordering.windows import SourcePartition
from feedline.protocol.schema import Schema

# The maximum number of side inputs that a worker or a host compares for one job.
MAX_SIDE_INPUTS = 4096


class Fingerprint(msgspec.Struct, frozen=True):
    """Digests of all that a source's part of the stream depends on."""

    data: str
    blocks: str
    operators: str
    order: str
    build: str


_CHANGES = {
    "data": "has other files or records",
    "blocks": "is cut into other blocks",
    "operators": "has other operators, seeds or arguments",
    "order": "is ordered by another shuffle, repeat, take or batch",
    "build": "runs other functions, or they use other values",
}
# What `set_state(allow=)` accepts.
CHANGES = (*_CHANGES, "sources", "weights")


class Identity(msgspec.Struct, frozen=True, omit_defaults=True):
    """Two pipelines with the same identity give the same stream."""

    sources: dict[str, Fingerprint]  # By label, in the order of the plan's partitions.
    weights: str
    libraries: dict[str, str]
    # Of the files and environment variables that functions name, or read for the first rows.
    side_inputs: dict[str, str] = {}

    @property
    def version(self) -> str:
        return digest_bytes(msgspec.json.encode(self))

    def list_differences(self, other: Identity) -> list[tuple[str, str]]:
        """Returns what differs from `other`, each as one of CHANGES with a sentence."""
        differences = []
        for label in sorted(self.sources.keys() | other.sources.keys()):
            current, saved = self.sources.get(label), other.sources.get(label)
            source = f"source {label!r}" if label else "the source"
            if current is None or saved is None:
                differences.append(("sources", f"{source} is {'new' if current else 'gone'}"))
                continue
            for change, sentence in _CHANGES.items():
                is_implied = change == "blocks" and current.data != saved.data
                if getattr(current, change) != getattr(saved, change) and not is_implied:
                    differences.append((change, f"{source} {sentence}"))
        if self.weights != other.weights and self.sources.keys() == other.sources.keys():
            differences.append(
                ("weights", "the mixture has other weights, or its inputs another order")
            )
        for name in sorted(self.libraries.keys() & other.libraries.keys()):
            if (new := self.libraries[name]) != (old := other.libraries[name]):
                differences.append(("build", f"{name} is {new}, not {old}"))
        # Other sources or data may mean other reads, so then only the common ones are compared.
        names = self.side_inputs.keys() & other.side_inputs.keys()
        for name in sorted(
            names if differences else self.side_inputs.keys() | other.side_inputs.keys()
        ):
            if self.side_inputs.get(name) != other.side_inputs.get(name):
                differences.append(("build", f"the {name}, which a function reads, differs"))
        return differences


class Plan(msgspec.Struct, frozen=True):
    """All that a host needs to compute the order and to read rows."""

    identity: Identity
    partitions: tuple[SourcePartition, ...]
    order: Order
    schema: Schema
    # The shapes of batches that workers make, which manifests refer to by index.
    block_shapes: tuple[Shape, ...] = ()
