"""Plans `repeat`, so that the weights and schedules of the mixtures below it hold."""

from msgspec.structs import replace as replace_fields

from feedline.ordering.nodes import Concat, Merge, Mix, Order, Repeat, Take
from feedline.planner.logical_plan import ChainScan, CompositeSource
from feedline.protocol.errors import PipelineError


def plan_repeat(node: Order, count: int | None) -> Order:
    """Returns the tree that gives `count` epochs of `node`, or endless ones if it is None.

    Raises:
        PipelineError: The weights or the schedule of a mixture in `node` would not hold.
    """
    if count is None:
        _reject_exhausted_mixtures(node)
    return Repeat(count, inputs=(node if count == 1 else _carry_schedules(node, can_carry=True),))


def _reject_exhausted_mixtures(node: Order) -> None:
    if node.is_endless or isinstance(node, Take):
        return
    if isinstance(node, Mix) and node.when_exhausted is None and len(node.inputs) > 1:
        raise PipelineError(
            f"repeat() after a mix of the finite inputs {list(node.names)} would ignore the "
            "weights, as each epoch has every row of every input once. Write repeat() on each "
            'input instead. Or give mix when_exhausted="continue" for such epochs, or "stop" to '
            "end each epoch with the first input that runs out."
        )
    for child in (*node.inputs, *_list_nested_trees(node)):
        _reject_exhausted_mixtures(child)


def _carry_schedules(node: Order, can_carry: bool, can_end: bool = False) -> Order:
    """Marks the schedules that must continue counting rows when `node` starts its next epoch.

    `can_carry` says whether the final cursor of the epoch includes that of `node`, and `can_end`
    whether a take above ends it.
    """
    if node.is_endless and not can_end:
        return node
    if isinstance(node, Mix) and len(node.schedule) > 1 and not node.restart_schedule:
        if not can_carry:
            raise PipelineError(
                f"The schedule of the mix of {list(node.names)} cannot count rows across the "
                "epochs of this repeat. Write repeat directly after mix or on its inputs, or give "
                "mix restart_schedule=True."
            )
        node = replace_fields(node, spans_epochs=True)
    for tree in _list_nested_trees(node):
        _carry_schedules(tree, can_carry=False, can_end=True)
    can_carry = can_carry and not isinstance(node, Concat | Merge)
    can_end = can_end or isinstance(node, Take) or (isinstance(node, Mix) and node.stop_at_first)
    return node.map_inputs(lambda child: _carry_schedules(child, can_carry, can_end))


def _list_nested_trees(node: Order) -> list[Order]:
    sources = [chain.source for chain in node.chains] if isinstance(node, ChainScan) else []
    return [
        tree for source in sources if isinstance(source, CompositeSource) for tree in source.trees
    ]
