"""Opens a planned tree: lists its files, partitions them into blocks and fixes its order."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from feedline.core.interfaces import Upstream
from feedline.execution.cached_chain import CachedChain
from feedline.execution.chain import OpenChain, Stage
from feedline.execution.program import Program
from feedline.operators.cache import Cache
from feedline.ordering.nodes import Order, Scan
from feedline.planner.fingerprint import compute_identity
from feedline.planner.logical_plan import Chain, ChainScan, list_input_names
from feedline.protocol.errors import PipelineError, SourceUnavailableError

# In each epoch, every host iterates over all block groups of a shuffle.
_MAX_SHUFFLED_BLOCKS = 1 << 26
# Any other OSError may be transient or specific to this worker, so hosts retry it.
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class _CacheRequest(NamedTuple):
    cache: Cache
    prefix_length: int  # The number of stages whose output is cached.
    retained_fields: frozenset[str] | None  # The fields that the later stages read.


def compile_tree(tree: Order) -> Program:
    """Returns the program of `tree`, with its sources opened and its operators bound.

    Raises:
        PipelineError: The data or an operator's position is invalid.
        SourceUnavailableError: A source cannot be opened, but a retry may succeed.
    """
    chains: list[OpenChain] = []
    cache_requests: list[_CacheRequest | None] = []

    def compile_node(node: Order, path: tuple[str, ...]) -> Order:
        if not isinstance(node, ChainScan):
            names = iter(list_input_names(node))
            return node.map_inputs(lambda child: compile_node(child, (*path, *next(names))))
        first_index = len(chains)
        for index, chain in enumerate(node.chains):
            chain_path = (*path, str(index)) if len(node.chains) > 1 else path
            open_chain, cache_request = _open_chain(chain, "/".join(chain_path))
            chains.append(open_chain)
            cache_requests.append(cache_request)
        seed = node.seed if _requires_interleaving(node) else None
        block_count = sum(chain.reader.partition.block_count for chain in chains[first_index:])
        if seed is not None and block_count > _MAX_SHUFFLED_BLOCKS:
            raise PipelineError(
                f"{chains[first_index].source} has {block_count} blocks, and a shuffle takes at "
                f"most {_MAX_SHUFFLED_BLOCKS}. Give the source larger blocks."
            )
        return Scan(tuple(range(first_index, len(chains))), seed)

    program = Program(compile_node(tree, ()), tuple(chains))
    compute_version = partial(_compute_prefix_version, program)
    cached_chains = (
        chain if request is None else CachedChain.create(chain, *request, compute_version)
        for chain, request in zip(chains, cache_requests, strict=True)
    )
    return replace(program, chains=tuple(cached_chains))


def get_upstream(chain: OpenChain) -> Upstream:
    """Returns `chain` as an operator that follows it sees it: without its cache and salts."""
    operators = tuple(chain.operators)
    unsalted = OpenChain("", "", chain.reader, tuple(map(Stage, operators)))
    return Upstream(chain.reader, operators, unsalted.compute)


def _requires_interleaving(scan: ChainScan) -> bool:
    """Returns whether a shuffle of `scan` needs more than the source's own permutation."""
    operators = [operator for chain in scan.chains for operator in chain.operators]
    return len(scan.chains) > 1 or any(
        operator.splits_records or operator.shuffles_whole_block for operator in operators
    )


def _remove_redundant_shuffles(chain: Chain) -> Chain:
    # The order permutes whole windows anyway, so the shuffle of a block matters only to a later
    # operator that depends on row order.
    stages = list(chain.stages)
    for index in reversed(range(len(stages))):
        operator = stages[index].operator
        if operator.shuffles_whole_block:
            del stages[index]
        elif not operator.ignores_order:
            break
    return replace(chain, stages=tuple(stages))


def _open_chain(chain: Chain, label: str) -> tuple[OpenChain, _CacheRequest | None]:
    source = chain.source
    uncached, cache, prefix_length = _remove_redundant_shuffles(chain).split_cache()
    try:
        reader = source.open(chain.get_requirements())
        operators = [operator.open() for operator in uncached.operators]
    except OSError as error:
        is_permanent = isinstance(error, _PERMANENT_ERRORS)
        error_type = PipelineError if is_permanent else SourceUnavailableError
        raise error_type(f"{source.describe()} cannot be opened: {error}") from error
    result = OpenChain(label, source.describe(), reader, (), source_scopes=chain.source_scopes)
    for stage, operator in zip(uncached.stages, operators, strict=True):
        bound_stage = stage._replace(operator=operator.bind(get_upstream(result)))
        result = replace(result, stages=(*result.stages, bound_stage))
    if cache is None:
        return result, None
    retained_fields = Chain(source, result.stages[prefix_length:]).get_requirements().fields
    return result, _CacheRequest(cache, prefix_length, retained_fields)


def _compute_prefix_version(program: Program, prefix: OpenChain) -> str:
    """Returns the cache version of `prefix`, which is the start of a chain of `program`."""
    version = compute_identity(Program(Scan((0,)), (prefix,))).version
    all_buckets = (operator.get_buckets() for operator in prefix.operators)
    if len(program.chains) > 1 and any(buckets and not buckets.widths for buckets in all_buckets):
        # The widths are fitted later, to a sample of every chain that has the same buckets.
        return version + compute_identity(program).version + program.digest_mtimes()
    return version
