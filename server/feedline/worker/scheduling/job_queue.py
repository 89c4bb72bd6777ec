"""What the scheduler tracks per job: its program, its blocks' states and their measured costs."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from feedline.execution.blocks import BlockSchema
from feedline.execution.program import Program
from feedline.execution.side_inputs import SideInput
from feedline.ordering.plan import MAX_SIDE_INPUTS
from feedline.ordering.windows import BlockId
from feedline.protocol.errors import WorkerError
from feedline.worker.compute.pool import ComputeProcess
from feedline.worker.scheduling.block_table import AwaitedBlocks, BlockState, BlockTable

# A batch is overdue after this time, or after this multiple of the job's slowest if that is longer.
MIN_STRAGGLER_SECONDS, STRAGGLER_FACTOR = 5.0, 4


@dataclass(eq=False, kw_only=True)
class FairShareGroup:
    """A recipient of a fair share of compute time: one job, or all jobs that are being opened.

    Attributes:
        process_requests: Futures that wait for an idle process, for a probe or a hedged attempt.
        busy_seconds: The compute time that the group has been charged.
    """

    process_requests: deque[asyncio.Future[ComputeProcess]] = field(default_factory=deque)
    busy_seconds: float = 0

    @property
    def has_required_blocks(self) -> bool:
        """Whether a call waits for one of the group's queued blocks."""
        return False


@dataclass(eq=False)
class BlockBatch:
    """Blocks that one call to a compute process computes in order.

    Attributes:
        pending_ids: The blocks that are not complete yet. All of them are RUNNING.
        start_time: When the batch was dispatched, by `time.monotonic`.
    """

    pending_ids: deque[BlockId]
    start_time: float


class SideInputLog:
    """The side inputs of a job, as they were first read.

    Args:
        probed_inputs: The inputs that the probes read. They are part of the job's version.

    Attributes:
        inputs: Up to MAX_SIDE_INPUTS inputs, by label.
        has_conflict: Whether one has changed. Compute processes may have memoized either value.
    """

    def __init__(self, probed_inputs: Collection[SideInput] = ()) -> None:
        self.inputs = {side_input.label: side_input for side_input in probed_inputs}
        self.has_conflict = False
        self._versioned_labels = frozenset(self.inputs)

    def merge_inputs(self, inputs: list[SideInput]) -> dict[str, str]:
        """Records the `inputs` that a batch has read.

        Returns:
            By label, the digests that the version omits, which hosts must compare between workers.

        Raises:
            WorkerError: If an input differs from what the job's earlier blocks read.
        """
        digests = {}
        for side_input in inputs:
            label = side_input.label
            if len(self.inputs) < MAX_SIDE_INPUTS:
                self.inputs.setdefault(label, side_input)
            if self.inputs.get(label, side_input).digest != side_input.digest:
                self.has_conflict = True
                raise WorkerError(
                    f"The {label}, which a function reads, has changed since the job first read "
                    "it. Open a new Loader to use it as it is now."
                )
            if label not in self._versioned_labels:
                digests[label] = side_input.digest
        return digests


@dataclass(eq=False)
class JobQueue(FairShareGroup):
    """A job as the scheduler sees it.

    Attributes:
        key: Identifies the job in the block stores and the compute processes.
        pickled_job: The result of `pickle_job`.
        block_schema: The schema in which blocks are encoded.
        program: The job's program.
        max_batch_seconds: The duration of its slowest batch. It decays over time.
        side_inputs: The side inputs that its functions have read.
        blocks: The state of every block that is requested and not stored.
        batches: The running batches, each with the task that runs it.
        block_bytes: The size of the latest block, or 0 before the first.
        block_seconds: The compute time of the latest block.
        has_crashed: If true, every batch has one block, so that a crash is attributed correctly.
        spill_deadline: Until this time, required blocks that do not fit in memory go to disk.
    """

    key: str
    pickled_job: bytes
    block_schema: BlockSchema
    program: Program
    max_batch_seconds: float = 0
    side_inputs: SideInputLog = field(default_factory=SideInputLog)
    blocks: BlockTable = field(default_factory=BlockTable)
    batches: dict[BlockBatch, asyncio.Task[None]] = field(default_factory=dict)
    block_bytes: int = 0
    block_seconds: float = math.inf
    has_crashed: bool = False
    spill_deadline: float = 0

    @property
    def required_blocks(self) -> Collection[BlockId]:
        """The queued blocks for which a call waits."""
        return self.blocks.by_state[BlockState.REQUIRED]

    @property
    def awaited_blocks(self) -> AwaitedBlocks:
        """The queued or running blocks for which a call waits."""
        return AwaitedBlocks(self.blocks)

    @property
    def has_required_blocks(self) -> bool:
        return bool(self.blocks.by_state[BlockState.REQUIRED])

    @property
    def queued_count(self) -> int:
        """The number of blocks that wait for a process."""
        by_state = self.blocks.by_state
        return len(by_state[BlockState.REQUIRED]) + len(by_state[BlockState.PREFETCH])

    @property
    def running_bytes(self) -> int:
        """The estimated size of the blocks that are being computed."""
        return self.blocks.count_blocks(BlockState.RUNNING) * self.block_bytes

    @property
    def straggler_timeout_seconds(self) -> float:
        """The duration after which a batch is overdue."""
        return max(MIN_STRAGGLER_SECONDS, STRAGGLER_FACTOR * self.max_batch_seconds)

    def list_overdue_batches(self) -> list[BlockBatch]:
        """Returns the batches that have run for longer than `straggler_timeout_seconds`."""
        cutoff = time.monotonic() - self.straggler_timeout_seconds
        return [batch for batch in self.batches if batch.start_time < cutoff]
