"""Makes the random numbers of different calls independent.

A pipeline that is used twice, as the branches of a fork are, has the same rows in both uses. So
this module works on calls: all stages that come from one call draw the same numbers, and no two
calls do. It changes only draws that would collide, because saved states depend on the draws.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from msgspec.structs import replace as replace_fields

from feedline.execution.chain import RandomScopes, Stage
from feedline.ordering.nodes import Merge, Mix, Order, Shuffle
from feedline.planner.logical_plan import Chain, ChainScan, CompositeSource, list_input_names
from feedline.planner.seeds import DefaultSeed, derive_seed
from feedline.sources.base.random_access import RandomAccessSource


class _Location(NamedTuple):
    """Where a chain is in the tree."""

    label: str = ""
    mix_input: str | None = None  # Its input's name in the outermost mixture.

    def enter_input(self, name: str, is_mix_input: bool = False) -> _Location:
        is_outermost = is_mix_input and self.mix_input is None
        return _Location(f"{self.label}/{name}", name if is_outermost else self.mix_input)


def resolve_randomness(tree: Order) -> Order:
    """Returns `tree` with builtin ints as seeds, and the scopes that its random stages need."""
    tree = _separate_zipped_shuffles(tree)
    assigner = _ScopeAssigner()
    _map_chains(tree, assigner.record_chain)
    assigner.assign_scopes()
    return _map_shuffle_seeds(_map_chains(tree, assigner.apply_to_chain), int)


def _map_chains(
    node: Order, transform: Callable[[Chain, _Location], Chain], location: _Location | None = None
) -> Order:
    """Applies `transform` to each chain, and before that to the chains inside its source."""
    location = location or _Location()
    if not isinstance(node, ChainScan):
        inputs = [
            _map_chains(
                child,
                transform,
                location.enter_input(name[0], isinstance(node, Mix)) if name else location,
            )
            for child, name in zip(node.inputs, list_input_names(node), strict=True)
        ]
        return replace_fields(node, inputs=tuple(inputs))
    chains = []
    for index, chain in enumerate(node.chains):
        chain_location = location.enter_input(str(index)) if len(node.chains) > 1 else location
        if isinstance(source := chain.source, CompositeSource):
            trees = (
                _map_chains(tree, transform, chain_location.enter_input(name, source.is_mixture))
                for name, tree in zip(source.input_names, source.trees, strict=True)
            )
            chain = replace(chain, source=source.replace_trees(trees))
        chains.append(transform(chain, chain_location))
    return replace_fields(node, chains=tuple(chains))


def _map_shuffle_seeds(node: Order, transform: Callable[[int], int]) -> Order:
    """Applies `transform` to the seed of each shuffle, wherever in the tree that shuffle runs."""
    if isinstance(node, ChainScan | Shuffle | Merge) and node.seed is not None:
        node = replace_fields(node, seed=transform(node.seed))
    if not isinstance(node, ChainScan):
        return node.map_inputs(lambda child: _map_shuffle_seeds(child, transform))
    return node.map_chains(lambda chain: _map_chain_seeds(chain, transform))


def _map_chain_seeds(chain: Chain, transform: Callable[[int], int]) -> Chain:
    source = chain.source
    if isinstance(source, CompositeSource):
        source = source.replace_trees(_map_shuffle_seeds(tree, transform) for tree in source.trees)
    if isinstance(source, RandomAccessSource) and source.steps:
        steps = (
            step._replace(value=transform(cast(int, step.value)))
            if step.kind == "shuffle"
            else step
            for step in source.steps
        )
        source = replace(source, steps=tuple(steps))
    stages = (
        stage._replace(operator=stage.operator.map_seed(transform))
        if stage.operator.is_shuffle
        else stage
        for stage in chain.stages
    )
    return replace(chain, source=source, stages=tuple(stages))


def _separate_zipped_shuffles(tree: Order) -> Order:
    """Gives another seed to each default shuffle that equals one in another input of a zip."""
    labels: dict[object, str] = {}

    def inspect_chain(chain: Chain, location: _Location) -> Chain:
        if isinstance(chain.source, CompositeSource) and not chain.source.is_mixture:
            for index, call in _find_aligned_calls(chain.source.trees):
                labels.setdefault(call, f"{location.label}/{index}")
        return chain

    def separate_seed(seed: int) -> int:
        is_aligned = isinstance(seed, DefaultSeed) and seed.call in labels
        return derive_seed(seed, "zip", labels[_get_call(seed)]) if is_aligned else seed

    _map_chains(tree, inspect_chain)
    return _map_shuffle_seeds(tree, separate_seed) if labels else tree


def _find_aligned_calls(inputs: tuple[Order, ...]) -> Iterator[tuple[int, object]]:
    """Yields the default shuffles of a zip that must change, each with the index of its input."""
    seeds = list(map(_list_shuffle_seeds, inputs))
    calls = [{call for _, call in input_seeds} - {None} for input_seeds in seeds]
    for index, input_seeds in enumerate(seeds):
        fixed_seeds = {
            value
            for other_index, other_seeds in enumerate(seeds)
            for value, call in other_seeds
            if other_index != index
            and (call is None or (other_index < index and call not in calls[index]))
        }
        new_calls = calls[index].difference(*calls[:index])
        yield from (
            (index, call)
            for value, call in input_seeds
            if call in new_calls and value in fixed_seeds
        )


def _list_shuffle_seeds(tree: Order) -> list[tuple[int, object]]:
    seeds = []

    def record_seed(seed: int) -> int:
        seeds.append((int(seed), _get_call(seed)))
        return seed

    _map_shuffle_seeds(tree, record_seed)
    return seeds


def _get_call(seed: int) -> object:
    return seed.call if isinstance(seed, DefaultSeed) else None


class _SequenceUse(NamedTuple):
    """One call's use of a sequence of random numbers. An equal `sequence` gives equal draws."""

    sequence: tuple[int | str, str]  # The seed or the kind of generator, and the stage's salt.
    call: Hashable
    # In a mixture it gets a scope even without a collision, so that a new input cannot change it.
    is_scoped_in_mix: bool


@dataclass
class _ScopeAssigner:
    _locations: dict[_SequenceUse, list[_Location]] = field(
        default_factory=lambda: defaultdict(list)
    )
    _scopes: dict[_SequenceUse | None, str] = field(default_factory=dict)

    def record_chain(self, chain: Chain, location: _Location) -> Chain:
        stage_uses = (_get_stage_uses(chain, stage) for stage in chain.stages)
        for uses in (_get_source_uses(chain), *stage_uses):
            for use in filter(None, uses):
                self._locations[use].append(location)
        return chain

    def assign_scopes(self) -> None:
        """Gives a call the label of its first chain as its scope, if it needs one."""
        uses_by_sequence: dict[Hashable, list[_SequenceUse]] = defaultdict(list)
        for use in self._locations:
            uses_by_sequence[use.sequence].append(use)
        for use, locations in self._locations.items():
            (label, mix_input), salt = locations[0], use.sequence[1]
            # A call that follows the mixture has the name of each input in its salt.
            is_in_mix = mix_input is not None and f"/{mix_input}/" not in f"{salt}/"
            sequence_uses = uses_by_sequence[use.sequence]
            other_uses = sequence_uses if is_in_mix else sequence_uses[: sequence_uses.index(use)]
            # Calls that share a chain differ in their stage's index.
            collides = any(
                set(locations).isdisjoint(self._locations[other]) for other in other_uses
            )
            if collides or (is_in_mix and use.is_scoped_in_mix):
                self._scopes[use] = label or "/"

    def apply_to_chain(self, chain: Chain, location: _Location) -> Chain:
        stages = []
        for stage in chain.stages:
            scopes = self._get_scopes(_get_stage_uses(chain, stage))
            if isinstance(stage.operator.random_seed, DefaultSeed):
                stage = stage._replace(operator=stage.operator.map_seed(int))
            stages.append(stage._replace(scopes=scopes))
        return Chain(chain.source, tuple(stages), self._get_scopes(_get_source_uses(chain)))

    def _get_scopes(self, uses: tuple[_SequenceUse | None, _SequenceUse | None]) -> RandomScopes:
        return RandomScopes(*(self._scopes.get(use, "") for use in uses))


def _get_source_uses(chain: Chain) -> tuple[_SequenceUse | None, _SequenceUse | None]:
    """Returns the source's use of its own seed, and of the global generators.

    A source's draws may determine its order, so they change only if they collide.
    """
    source = chain.source
    seeded = unseeded = None
    if source.seed_name is not None:
        seeded = _SequenceUse((source.seed_name, ""), id(source), False)
    if source.uses_global_generators:
        unseeded = _SequenceUse(("global", ""), id(source), False)
    return seeded, unseeded


def _get_stage_uses(chain: Chain, stage: Stage) -> tuple[_SequenceUse | None, _SequenceUse | None]:
    """Returns the stage's use of its own seed, and of the global generators."""
    operator, source = stage.operator, chain.source
    # Draws depend on the row index, so a call counts as a new one if a later shuffle permutes
    # its source.
    steps = source.steps if isinstance(source, RandomAccessSource) else ()
    call = operator.call_id, tuple(step.value for step in steps if step.kind == "shuffle")
    seeded = unseeded = None
    if (seed := operator.random_seed) is not None:
        seeded = _SequenceUse((int(seed), stage.salt), call, isinstance(seed, DefaultSeed))
    if operator.list_functions():
        unseeded = _SequenceUse(("global", stage.salt), call, True)
    return seeded, unseeded
