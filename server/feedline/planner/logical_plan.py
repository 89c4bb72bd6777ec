"""A pipeline before it is opened: a tree of order nodes, with chains at its leaves."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from feedline.core.interfaces import Operator, Reorder, Requirements, Source, is_index_preserving
from feedline.execution.chain import NO_SCOPES, RandomScopes, Stage
from feedline.operators.cache import Cache
from feedline.ordering.nodes import Mix, Mux, Node, Order, Scan


class CompositeSource(Source):
    """A source whose records are the rows of other plans. Subclasses are dataclasses."""

    is_cacheable = False
    # Whether each record is a row of one input. Otherwise it has a row of every input.
    is_mixture: ClassVar[bool] = False
    trees: tuple[Order, ...]

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of each of `trees`."""
        return tuple(map(str, range(len(self.trees))))

    def replace_trees(self, trees: Iterable[Order]) -> Self:
        """Returns a copy whose inputs are `trees`."""
        return replace(self, trees=tuple(trees))  # type: ignore[type-var]


@dataclass(frozen=True)
class Chain:
    """A source and the stages that run on each of its blocks."""

    source: Source
    stages: tuple[Stage, ...] = ()
    source_scopes: RandomScopes = NO_SCOPES

    @property
    def operators(self) -> list[Operator]:
        """The operator of each stage."""
        return [stage.operator for stage in self.stages]

    def append_operator(self, operator: Operator, salt: str) -> Chain:
        """Returns the chain with a last stage of `operator` and `salt`, fused if possible."""
        if self.stages and (fused := operator.fuse_with(self.stages[-1].operator)):
            return replace(self, stages=(*self.stages[:-1], Stage(fused, salt)))
        return replace(self, stages=(*self.stages, Stage(operator, salt)))

    def get_requirements(self) -> Requirements:
        """Returns what the operators require of the source."""
        requirements = Requirements()
        for operator in reversed(self.operators):
            requirements = operator.get_requirements(requirements)
        return requirements

    def split_cache(self) -> tuple[Chain, Cache | None, int]:
        """Returns the chain without its cache marker, the marker or None, and its stage index."""
        for index, operator in enumerate(self.operators):
            if isinstance(operator, Cache):
                stages = self.stages[:index] + self.stages[index + 1 :]
                return replace(self, stages=stages), operator, index
        return self, None, 0


class ChainScan(Scan, frozen=True):
    """A Scan that holds its chains. The compiler replaces them by source indices."""

    chains: tuple[Chain, ...] = ()

    def map_chains(self, function: Callable[[Chain], Chain]) -> ChainScan:
        """Returns a scan of `function(chain)` for each chain."""
        return ChainScan((), self.seed, tuple(map(function, self.chains)))


def fold_into_source(node: Order, step: Reorder) -> ChainScan | None:
    """Returns `node` with its source doing `step`.

    Returns None unless `node` is one chain whose source supports `step` and whose row i comes from
    record i, since the stream would otherwise change.
    """
    match node:
        case ChainScan(chains=[chain]) if is_index_preserving(chain.operators):
            if (source := chain.source.apply_reorder(step)) is not None:
                return ChainScan((), node.seed, (replace(chain, source=source),))
    return None


def list_input_names(node: Node) -> list[tuple[str, ...]]:
    """Returns, for each input of `node`, the components that it adds to the labels of sources."""
    match node:
        case Mix() | Mux():
            return [(name,) for name in node.names]
    return [(str(index),) for index in range(len(node.inputs))] if len(node.inputs) > 1 else [()]
