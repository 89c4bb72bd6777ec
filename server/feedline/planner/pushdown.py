"""Decides where each operator runs.

A pipeline is a tree of order nodes, with chains of block operators at its leaves. An operator that
follows an order node is pushed down into the node's inputs if that gives the same stream.
Otherwise a small stream is materialized as one block, and a large one is rejected.
"""

import functools
from dataclasses import replace
from typing import cast

from msgspec.structs import replace as replace_fields

from feedline.core.interfaces import Operator, Reorder, Scope, Source
from feedline.execution.cached_chain import reject_cached_shuffle
from feedline.operators.batch import BatchRows, Collate, Unbatch
from feedline.operators.bucket import BucketRows
from feedline.operators.cache import Cache
from feedline.operators.shuffle import ShuffleBlock
from feedline.ordering.nodes import (
    Batches,
    Bucket,
    Concat,
    Merge,
    Mix,
    Mux,
    Order,
    Repeat,
    Shuffle,
    Take,
)
from feedline.planner.logical_plan import (
    Chain,
    ChainScan,
    fold_into_source,
    list_input_names,
)
from feedline.planner.materialized_source import MaterializedSource
from feedline.planner.shuffles import shuffle_chain
from feedline.planner.zip_sources import make_zip_source
from feedline.protocol.errors import PipelineError
from feedline.sources.base.random_access import RandomAccessSource

# By node type, the widest scope of an operator that may be pushed into the node's inputs.
_MAX_PUSHED_SCOPES = {
    Take: Scope.ONE_TO_ONE,
    Mux: Scope.ONE_TO_ONE,
    Mix: Scope.ROW,
    Concat: Scope.BLOCK,
    Merge: Scope.BLOCK,
    Repeat: Scope.BLOCK,
}
_MAX_BLOCK_SHUFFLE_BUFFER = 1 << 15


def make_scan(source: Source) -> ChainScan:
    """Returns the tree that reads `source` in order."""
    return ChainScan((), None, (Chain(source),))


def push_operator(node: Order, operator: Operator, salt: str = "") -> Order:
    """Returns the tree in which `operator` runs on the elements of `node`.

    Args:
        node: The input of the operator.
        operator: The operator to push down.
        salt: The names of the inputs that `operator` has been pushed into so far. It makes the
            random numbers of the operator's copies independent.

    Raises:
        PipelineError: The operator cannot follow `node`. If that depends on the size of the data,
            the compiler raises it instead.
    """
    match node:
        case Batches(collate=False) if member_operator := operator.get_member_operator():
            return node.map_inputs(lambda child: push_operator(child, member_operator, salt))
        case Batches() | Bucket():
            return push_operator(lower_batches(node), operator, salt)
        case ChainScan(chains=[_]):
            return node.map_chains(lambda chain: chain.append_operator(operator, salt))
        case ChainScan():
            if operator.scope is not Scope.STREAM:
                salts = (f"{salt}/{index}" for index in range(len(node.chains)))
                return node.map_chains(lambda chain: chain.append_operator(operator, next(salts)))
        case Shuffle():
            if operator.may_precede_buffered_shuffle:
                return node.map_inputs(lambda child: push_operator(child, operator, salt))
            if all(isinstance(below, ChainScan | Concat) for below in node.inputs[0].walk()):
                return push_operator(_lower_shuffle(node, operator), operator, salt)
        case _ if operator.scope <= _MAX_PUSHED_SCOPES[type(node)]:
            salts = ("/".join((salt, *name)) for name in list_input_names(node))
            return node.map_inputs(lambda child: push_operator(child, operator, next(salts)))
        case Repeat() if operator.batches_across_epochs:
            if scan := fold_into_source(node.inputs[0], Reorder("repeat", node.count)):
                batched = push_operator(scan, operator, salt)
                return batched if node.count else replace_fields(node, inputs=(batched,))
    return push_operator(_materialize_stream(node, operator), operator, salt)


def push_to_rows(node: Order, operator: Operator) -> Order:
    """Returns the tree in which `operator` runs on the rows of `node`, before any batching."""
    if node.shapes:
        return node.map_inputs(lambda child: push_to_rows(child, operator))
    return push_operator(node, operator)


def lower_batches(node: Order) -> Order:
    """Returns the tree in which workers make the batches that the order makes in `node`."""
    operator: Operator
    match node:
        case Batches():
            operator = BatchRows(False, node.size, node.drop_last)
        case Bucket():
            operator = BucketRows(False, _find_measured_keys(node), node.buckets)
        case _:
            return node.map_inputs(lower_batches) if node.shapes else node
    lowered = push_operator(node.inputs[0], operator)
    return plan_collate(lowered) if node.collate else lowered


def unify_batching(trees: list[Order]) -> tuple[Order, ...]:
    """Returns `trees` as the inputs of one node: the order batches all of them, or none."""
    return tuple(trees if all(tree.shapes for tree in trees) else map(lower_batches, trees))


def plan_zip(trees: list[Order]) -> Order:
    """Returns the tree that zips `trees`. Raises PipelineError if all of them are endless."""
    return make_scan(make_zip_source(tuple(trees)))


def plan_collate(node: Order) -> Order:
    """Returns the tree that collates each batch of `node`."""
    match node:
        case Batches() | Bucket():
            return replace_fields(node, collate=True)
        case _ if node.shapes:
            return node.map_inputs(plan_collate)
    operators = _get_first_chain(node).operators
    is_bucketed = any(operator.get_buckets() is not None for operator in operators)
    return push_operator(node, Collate(pad=is_bucketed))


def wrap_each_epoch(node: Order, wrapper: Order) -> Order:
    """Returns the tree that applies `wrapper` to each epoch of `node` separately."""
    if isinstance(node, Repeat):
        return node.map_inputs(lambda child: wrap_each_epoch(child, wrapper))
    return replace_fields(wrapper, inputs=(node,))


def plan_take(node: Order, count: int) -> Order:
    """Returns the tree that gives the first `count` elements of `node`."""
    return fold_into_source(node, Reorder("take", count)) or Take(count, inputs=(node,))


def plan_unbatch(node: Order, level: int) -> Order:
    """Returns the tree that removes `level` levels of nesting from `node`, or all if it is -1.

    A batch and the unbatch that undoes it are both removed, so that neither must span blocks.
    """
    while level:
        match node:
            case Batches(collate=False, drop_last=False):
                node = node.inputs[0]
            case ChainScan() if all(map(_is_undone_by_unbatch, node.chains)):
                node = node.map_chains(lambda chain: replace(chain, stages=chain.stages[:-1]))
            case _:
                return push_operator(node, Unbatch(max(level, -1)))
        level -= 1
    return node


def plan_cache(node: Order, cache: Cache) -> Order:
    """Returns the tree in which each chain of `node` stores its current output in `cache`.

    Raises:
        PipelineError: A source cannot be cached, or a shuffle could not be replayed.
    """
    if isinstance(node, ChainScan):
        return node.map_chains(lambda chain: _append_cache(chain, cache))
    return node.map_inputs(lambda child: plan_cache(child, cache))


def _append_cache(chain: Chain, cache: Cache) -> Chain:
    source = chain.source
    if not source.is_cacheable:
        raise PipelineError(
            f"cache() cannot keep the rows of {source.describe()}, as it cannot tell if they "
            "change between epochs or runs. Write it on a source of files or of items."
        )
    chain, _, _ = chain.split_cache()
    chain = chain.append_operator(cache, "")
    if not isinstance(source, RandomAccessSource):
        return chain
    # A cached block has the same records in every epoch, so the source's shuffles move after it.
    steps, seeds = list(source.steps), []
    while steps and steps[-1].kind == "shuffle":
        seeds.append(cast(int, steps.pop().value))
    if any(step.kind == "shuffle" for step in steps):
        reject_cached_shuffle(steps[-1].kind)
    for operator in chain.operators:
        if seeds and not operator.ignores_order:
            reject_cached_shuffle(operator.name)
    chain = replace(chain, source=replace(source, steps=tuple(steps)))
    return functools.reduce(shuffle_chain, reversed(seeds), chain)


def _lower_shuffle(node: Shuffle, following: Operator) -> Order:
    """Returns the tree in which the buffered shuffle `node` runs inside each block."""
    if node.size > _MAX_BLOCK_SHUFFLE_BUFFER:
        raise PipelineError(
            f"Before {following.name}, a shuffle's buffer_size may be at most "
            f"{_MAX_BLOCK_SHUFFLE_BUFFER}, not {node.size}. Write shuffle() without buffer_size, "
            "which permutes the whole epoch."
        )
    return push_operator(node.inputs[0], ShuffleBlock(node.seed, node.size))


def _materialize_stream(node: Order, following: Operator) -> ChainScan:
    """Returns a scan of `node` as one block. Raises PipelineError if `node` is endless."""
    name, hint = type(node).__name__.lower(), following.hint
    match node:
        case ChainScan() | Merge():
            name = "a shuffled concat"
        case Take() | Mux() | Mix() if not following.shapes:
            suffix = ", on each input" if len(node.inputs) > 1 else ""
            hint = f"Write {following.name} before {name}{suffix}."
    message = (
        f"{following.describe()} cannot follow {name} on a stream of many blocks, which are "
        f"computed independently. {hint}"
    )
    if node.is_endless:
        raise PipelineError(message)
    return make_scan(MaterializedSource((node,), message))


def _is_undone_by_unbatch(chain: Chain) -> bool:
    return bool(chain.stages) and chain.stages[-1].operator.is_undone_by_unbatch


def _find_measured_keys(node: Bucket) -> tuple[str, ...]:
    operators = reversed(_get_first_chain(node).operators)
    return next(operator.measured_keys for operator in operators if operator.measured_keys)


def _get_first_chain(node: Order) -> Chain:
    return next(below for below in node.walk() if isinstance(below, ChainScan)).chains[0]
