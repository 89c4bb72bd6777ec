"""Decides where a shuffle of whole epochs runs: in the sources, in the order, or in both."""

from dataclasses import replace

from feedline.core.interfaces import Reorder
from feedline.operators.row_functions import Demux
from feedline.operators.shuffle import ShuffleBlock
from feedline.ordering.nodes import Concat, Merge, Mix, Mux, Order, Repeat, Shuffle, Take
from feedline.planner.logical_plan import Chain, ChainScan
from feedline.planner.seeds import derive_seed
from feedline.protocol.errors import PipelineError

# Hosts permute the output of a take or a batch, and workers must store all of it meanwhile.
_MAX_SHUFFLED_BATCHES = 10_000
_MAX_SHUFFLED_AFTER_TAKE = 1 << 20
# The inputs of a Merge are shuffled, so these sizes only set how often their weights are updated.
_MERGED_ROWS, _MERGED_BATCHES = 4096, 64


def plan_shuffle(node: Order, seed: int) -> Order:
    """Returns the tree that gives each epoch of `node` in a random order determined by `seed`.

    Raises:
        PipelineError: `node` concatenates finite inputs and an endless one.
    """
    match node:
        case Repeat() | Shuffle():
            return node.map_inputs(lambda child: plan_shuffle(child, seed))
        case Mix() | Mux():
            seeds = (derive_seed(seed, name) for name in node.names)
            return node.map_inputs(lambda child: plan_shuffle(child, next(seeds)))
        case ChainScan() | Concat() | Merge():
            return _shuffle_concatenation(_flatten_concatenation(node), seed)
        case Take() if node.count:
            buffer_size = min(node.count, _MAX_SHUFFLED_AFTER_TAKE)
        case _:
            buffer_size = _MAX_SHUFFLED_BATCHES
    # If the input is already in random order, it may exceed the buffer: permuting runs suffices.
    return Shuffle(buffer_size, seed, not _is_shuffled(node), inputs=(node,))


def shuffle_chain(chain: Chain, seed: int) -> Chain:
    """Returns `chain` with its source permuted by `seed` if possible, and else each block."""
    step = Reorder("shuffle", seed)
    source = None if _has_random_demux(chain) else chain.source.apply_reorder(step)
    if source is not None and all(operator.ignores_order for operator in chain.operators):
        _, cache, _ = chain.split_cache()
        if cache is None:
            return replace(chain, source=source)
        # A cached block holds the same records in every epoch. One fixed permutation, the same for
        # all seeds, assigns records to blocks, so that sorted input leaves no trace. The blocks
        # are then shuffled like those of a file.
        chain = replace(chain, source=chain.source.apply_reorder(Reorder("deal", 0)) or source)
    return chain.append_operator(ShuffleBlock(seed), "")


def _has_random_demux(chain: Chain) -> bool:
    """Returns whether a demux follows a random operator, whose draws depend on the row index."""
    operators = chain.operators
    return any(
        isinstance(operator, Demux)
        and any(earlier.random_seed is not None for earlier in operators[:index])
        for index, operator in enumerate(operators)
    )


def _flatten_concatenation(node: Order) -> list[Order]:
    if isinstance(node, Concat | Merge):
        return [part for child in node.inputs for part in _flatten_concatenation(child)]
    return [node]


def _shuffle_concatenation(parts: list[Order], seed: int) -> Order:
    scans = [part for part in parts if isinstance(part, ChainScan)]
    if len(scans) == len(parts):
        return _shuffle_scans(scans, seed)
    if parts[-1].is_endless:
        raise PipelineError(
            "shuffle() cannot spread the other inputs of concat over an endless one. Write repeat "
            f"after concat, or use mix. shuffle(buffer_size={_MAX_SHUFFLED_BATCHES}) permutes "
            "only each run of that many rows."
        )
    subtrees = [part for part in parts if not isinstance(part, ChainScan)]
    inputs = [
        plan_shuffle(part, derive_seed(seed, "part", index)) for index, part in enumerate(subtrees)
    ]
    if scans:
        inputs.append(_shuffle_scans(scans, seed))
    return Merge(_MERGED_BATCHES if parts[0].shapes else _MERGED_ROWS, seed, inputs=tuple(inputs))


def _shuffle_scans(scans: list[ChainScan], seed: int) -> ChainScan:
    chains = [chain for scan in scans for chain in scan.chains]
    seeds = (derive_seed(seed, index) if index else seed for index in range(len(chains)))
    previous_seeds = [scan.seed for scan in scans if scan.seed is not None]
    shuffled_chains = tuple(map(shuffle_chain, chains, seeds, strict=True))
    return ChainScan((), derive_seed(seed, *previous_seeds), shuffled_chains)


def _is_shuffled(node: Order) -> bool:
    match node:
        case ChainScan():
            return node.seed is not None
        case Shuffle(is_single_run=True):
            return True
        case Concat():
            return False
    return all(map(_is_shuffled, node.inputs))
