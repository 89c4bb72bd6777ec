"""A chain that caches the output of its source and first operators: its prefix.

An entry serves every epoch, so the prefix runs without its shuffles. Each epoch's shuffles are
then applied to the entry, which gives the same rows in the same order.
"""

import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from feedline.common.hashing import Indices
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Operator, Scope
from feedline.core.table import Column, Table, split_fields
from feedline.execution import cache_format, recording
from feedline.execution.block_cache import BlockCache
from feedline.execution.chain import OpenChain, StageObserver
from feedline.execution.side_inputs import SideInput
from feedline.operators.cache import Cache
from feedline.operators.loss_masks import list_mask_names
from feedline.protocol.code.graph import CodeGraph
from feedline.protocol.errors import PipelineError


class _Entry(NamedTuple):
    """The cached output of the prefix for one block. Entries store the fields in this order."""

    data: Column
    origin: Indices
    shuffle_origins: list[Indices]  # For each shuffle, the origins of the rows that reached it.
    drops: dict[str, int]
    lengths: list[int]
    # The fields of each SideInput, and whether all blocks must agree on it. Omitted if empty.
    side_inputs: Sequence[tuple[Any, ...]] = ()


class _SeedAccessError(Exception):
    """An operator in the prefix has read `BlockContext.key`."""


class _UnseededContext(BlockContext):
    """Detects random operators, all of which read `key`."""

    @property
    def key(self) -> int:
        raise _SeedAccessError

    @key.setter
    def key(self, value: int) -> None:
        pass


@dataclass(frozen=True)
class CachedChain(OpenChain):
    """A chain that reads the output of its prefix from a cache, and computes it on a miss.

    Attributes:
        prefix_length: The number of stages in the prefix.
        retained_fields: The fields that later operators use, or None for all.
        block_cache: The entries.
        scope: The user code in the prefix, or None if there is none.
    """

    prefix_length: int
    retained_fields: frozenset[str] | None
    block_cache: BlockCache
    scope: recording.RecordingScope | None

    @classmethod
    def create(
        cls,
        chain: OpenChain,
        cache: Cache,
        prefix_length: int,
        retained_fields: frozenset[str] | None,
        compute_version: Callable[[OpenChain], str],
    ) -> CachedChain:
        """Returns `chain` with a cache, and creates the cache's directory.

        Args:
            chain: The chain without a cache.
            cache: The arguments of `cache()`.
            prefix_length: The number of stages before `cache()`.
            retained_fields: The fields that later operators use, or None for all.
            compute_version: Returns a digest of a chain's data, code and arguments.

        Raises:
            PipelineError: The prefix cannot be cached, or the directory cannot be created.
        """
        while prefix_length and chain.operators[prefix_length - 1].is_shuffle:
            prefix_length -= 1
        operators = chain.operators[:prefix_length]
        _check_shuffles(operators)
        shuffle_mask = [operator.is_shuffle for operator in operators]
        unshuffled_stages = tuple(
            stage
            for stage, is_shuffle in zip(chain.stages, shuffle_mask, strict=False)
            if not is_shuffle
        )
        # The mtimes detect an edit that keeps a file's size and misses the fingerprint's samples.
        # A block that skipped corrupt records must not serve a source that would reject them.
        data_version = chain.reader.digest_mtimes(), chain.reader.max_errors
        prefix_chain = replace(chain, label="", stages=unshuffled_stages)
        key: list[Any] = [
            compute_version(prefix_chain),
            data_version,
            shuffle_mask,
            retained_fields,
        ]
        scope = None
        if functions := prefix_chain.list_functions():
            graph = _analyze_functions(functions)
            # Entries name side inputs by path, and another checkout reads those at other paths.
            key.append(sorted(graph.root_directories))
            scope = recording.RecordingScope.from_graph(graph)
        if any(revisions := [operator.cache_revision for operator in operators]):
            key.append(revisions)
        identity = digesting.digest_data(key)
        directory = Path(cache.directory).expanduser().absolute()
        try:
            directory.mkdir(cache.mode, parents=True, exist_ok=True)
        except OSError as error:
            raise PipelineError(
                f"cache() cannot make {directory}: {error}. Give it a directory that the workers "
                "may write to."
            ) from None
        block_cache = BlockCache(directory, identity, cache.max_bytes, cache.mode)
        return cls(
            chain.label,
            chain.source,
            chain.reader,
            chain.stages,
            prefix_length,
            retained_fields,
            block_cache,
            scope,
        )

    def describe(self) -> list[str]:
        lines = super().describe()
        lines.insert(1 + self.prefix_length, f"cache in {self.block_cache.entry_directory}")
        return lines

    def start_block(
        self, context: BlockContext, observer: StageObserver | None
    ) -> tuple[Table, int]:
        started = time.perf_counter()
        # An observer checks that blocks are deterministic, so they must be computed.
        stored = (
            None
            if observer
            else self.block_cache.get(context.block.index, self._allows_narrow_integers)
        )
        entry = None if stored is None else _Entry(*stored)
        if entry is None or not _accept_side_inputs(entry):
            entry = self._compute_and_record(context, observer)
            started = time.perf_counter()
            parts = self._serialize_entry(entry)
            if not observer:
                self.block_cache.put(context.block.index, parts)
        context.drops.update(entry.drops)
        table = self._apply_shuffles(entry, context)
        context.stage_seconds["cache"] = time.perf_counter() - started
        return table, self._cached_stage_count

    @cached_property
    def _cached_stage_count(self) -> int:
        """The stages of the prefix and the shuffles directly after it, applied as one gather."""
        following_shuffles = takewhile(
            lambda operator: operator.is_shuffle, self.operators[self.prefix_length :]
        )
        return self.prefix_length + len(list(following_shuffles))

    @cached_property
    def _allows_narrow_integers(self) -> bool:
        """Whether the next operator can take an entry's integers in their stored dtype."""
        following = next(iter(self.operators[self._cached_stage_count :]), None)
        return following is not None and following.accepts_narrow_integers

    def _compute_and_record(self, context: BlockContext, observer: StageObserver | None) -> _Entry:
        if self.scope is None:
            return self._compute_entry(context, observer)
        with recording.record_inputs(self.scope) as recorded:
            entry = self._compute_entry(context, observer)
        shared = set(recorded.list_shared_inputs())
        inputs = [(*side_input, side_input in shared) for side_input in recorded.list_all_inputs()]
        return entry._replace(side_inputs=inputs)

    def _compute_entry(self, context: BlockContext, observer: StageObserver | None) -> _Entry:
        source_context = BlockContext(
            context.block, context.scratch, stage_seconds=context.stage_seconds
        )
        unseeded_context = _UnseededContext(
            source_context.block, context.scratch, source_context.drops, context.stage_seconds
        )
        generator_states = _get_generator_states()
        table, _ = super().start_block(source_context, observer)
        if _get_generator_states() != generator_states:
            _reject_random_stage(self.source)
        shuffle_origins = []
        for stage_index, operator in enumerate(self.operators[: self.prefix_length]):
            if operator.is_shuffle:
                shuffle_origins.append(table.origin)
                continue
            try:
                table = self.run_stage(stage_index, table, unseeded_context, observer)
            except _SeedAccessError:
                _reject_random_stage(operator.describe())
            if _get_generator_states() != generator_states:
                _reject_random_stage(operator.describe())
        data = table.data
        if self.retained_fields is not None and (fields := split_fields(data)):
            # A field that is absent must be reported with the names of all present fields.
            if self.retained_fields <= fields.keys():
                retained = self.retained_fields | list_mask_names(self.retained_fields)
                data = {name: column for name, column in fields.items() if name in retained}
        return _Entry(
            data,
            table.origin,
            shuffle_origins,
            dict(source_context.drops),
            unseeded_context.lengths,
        )

    def _serialize_entry(self, entry: _Entry) -> list[bytes | memoryview]:
        try:
            return cache_format.dumps(tuple(entry) if entry.side_inputs else entry[:-1])
        except (TypeError, RecursionError) as error:
            raise PipelineError(
                f"cache() cannot keep the rows of {self.source}: {error}. They may hold numbers, "
                "arrays, text, bytes, None, lists, tuples and dicts. Drop other fields with select."
            ) from None

    def _apply_shuffles(self, entry: _Entry, context: BlockContext) -> Table:
        table, context.lengths = Table(entry.data, entry.origin), entry.lengths
        operators = self.operators[: self._cached_stage_count]
        shuffle_indices = [index for index, operator in enumerate(operators) if operator.is_shuffle]
        if not shuffle_indices or not len(table):
            return table
        rows = np.arange(len(table))
        if entry.shuffle_origins:
            order = entry.shuffle_origins[0]
            for stage_index, origins in zip(shuffle_indices, entry.shuffle_origins, strict=False):
                if len(origins) < len(order):  # A filter has dropped rows.
                    order = order[np.isin(order, origins)]
                order = self.run_stage(stage_index, Table({}, order), context, None).origin
            rank = np.empty(order.max() + 1, np.int64)
            rank[order] = np.arange(len(order))
            rows = np.argsort(rank[table.origin], kind="stable")
            if entry.lengths:
                context.lengths = np.array(entry.lengths)[rows].tolist()
        for stage_index in shuffle_indices[len(entry.shuffle_origins) :]:
            rows = self.run_stage(stage_index, Table({}, rows), context, None).origin
        return table.take(rows)


def _analyze_functions(functions: list[Any]) -> CodeGraph:
    """Returns their graph. Raises PipelineError if they refer to a value that has no digest."""
    graph, _ = CodeGraph.from_functions(functions)
    if graph.opaque_values:
        raise PipelineError(
            f"cache() cannot tell when its entries are stale, as a function before it refers to "
            f"{graph.opaque_values[0]}, whose state cannot be read. Let the function open it on "
            "first use, under functools.cache, or write cache() before that function."
        )
    for function in graph.cached_functions:  # They must read their files again, to be recorded.
        function.cache_clear()
    return graph


def _accept_side_inputs(entry: _Entry) -> bool:
    """Returns whether the side inputs of `entry` are unchanged. If so, records them as read."""
    inputs = [(SideInput(*fields), is_shared) for *fields, is_shared in entry.side_inputs]
    if not all(side_input.is_current() for side_input, _ in inputs):
        return False
    recording.add_current_inputs([side_input for side_input, is_shared in inputs if is_shared])
    return True


def _check_shuffles(operators: list[Operator]) -> None:
    """Raises PipelineError unless every shuffle among `operators` can be deferred.

    That requires that it moves complete records, and that no later operator reads adjacent rows.
    """
    shuffle_indices = [index for index, operator in enumerate(operators) if operator.is_shuffle]
    for index, operator in enumerate(operators if shuffle_indices else ()):
        if index > shuffle_indices[-1]:
            # The deferred shuffle reorders the rows by their origins.
            if operator.scope > Scope.ROW or not operator.tracks_origins:
                reject_cached_shuffle(operator.name)
        elif operator.scope > Scope.ROW or operator.splits_records or not operator.ignores_order:
            reject_cached_shuffle(operators[-1].name)


def reject_cached_shuffle(name: str) -> NoReturn:
    """Raises the PipelineError for caching the operator `name` after a shuffle."""
    raise PipelineError(
        f"cache() cannot keep the output of {name} after shuffle, as later epochs could not be "
        f"shuffled afresh. Write cache() before {name}, or shuffle after cache()."
    )


def _reject_random_stage(stage_name: str) -> NoReturn:
    raise PipelineError(
        f"cache() cannot keep the output of {stage_name}, which draws new random numbers in each "
        "epoch. Write cache() before it."
    )


def _get_generator_states() -> Any:
    numpy_state: Any = np.random.get_state()
    torch = sys.modules.get("torch")
    torch_state = torch and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state
