"""Checks that all blocks of a stream were computed from the same side inputs."""

from feedline.ordering.plan import MAX_SIDE_INPUTS
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import WorkerError


class SideInputChecker:
    """Records the digests of the files and environment variables that user functions read."""

    def __init__(self) -> None:
        # For each side input's label: its digest, and the address of the first worker to read it.
        self._first_reads: dict[str, tuple[str, str]] = {}

    def check_manifest(self, manifest: pb.Manifest, address: str) -> None:
        """Compares the side inputs in `manifest`, from the worker at `address`, with earlier ones.

        Raises:
            WorkerError: A side input's digest differs from that in an earlier manifest.
        """
        for label, digest in manifest.side_inputs.items():
            if len(self._first_reads) < MAX_SIDE_INPUTS:
                self._first_reads.setdefault(label, (digest, address))
            expected_digest, first_address = self._first_reads.get(label, (digest, ""))
            if digest != expected_digest:
                raise WorkerError(
                    f"The {label}, which a function reads, is not the same for block "
                    f"{manifest.block.index} on {address} as for an earlier block on "
                    f"{first_address}. Give all workers the same one, and open a new Loader."
                )
