"""Opens loader states of format 1.

Format 1 fixed the window width of each input of a mixture when the stream started, and kept it in
that input's entry. In format 2 the width follows the weights, and windows and runs record it.
"""

from typing import Any

from feedline.ordering.nodes import Cursor, Merge, Mix, Order
from feedline.ordering.windows import FAN_IN


def migrate_cursor(cursor: Cursor, fan_in: int = FAN_IN) -> Cursor:
    """Converts a cursor of format 1 to format 2. Entries keep their widths, and so their order.

    Args:
        cursor: A cursor of format 1. It is not modified.
        fan_in: The window width that the enclosing mixtures give to this cursor's input.
    """
    cursor = dict(cursor)
    if "offset" in cursor and fan_in != FAN_IN:
        cursor["fan_in"] = fan_in
    if "input" in cursor:
        cursor["input"] = migrate_cursor(cursor["input"], fan_in)
    if "inputs" in cursor:
        cursor["inputs"] = {
            name: {**entry, "input": migrate_cursor(entry["input"], min(fan_in, entry["fan_in"]))}
            for name, entry in cursor["inputs"].items()
        }
    return cursor


def remove_fixed_widths(cursor: Any) -> Any:
    """Returns `cursor` without the widths of format 1, so that they follow changed weights."""
    if "inputs" in cursor:
        inputs = {
            name: {"live": entry["live"], "input": remove_fixed_widths(entry["input"])}
            for name, entry in cursor["inputs"].items()
        }
        return {**cursor, "inputs": inputs}
    if "input" in cursor:
        return {**cursor, "input": remove_fixed_widths(cursor["input"])}
    return cursor


def get_upgrade_hint(order: Order, changes: set[str]) -> str:
    """Returns a hint on the arguments that reproduce a stream of format 1, or "" if none apply.

    Args:
        order: The order of the pipeline that rejects a state.
        changes: The kinds of difference, by the names that `allow` has for them.
    """
    nodes, suggestions = list(order.walk()), []
    if changes & {"order", "sources"} and any(isinstance(node, Merge) for node in nodes):
        suggestions.append("write shuffle(buffer_size=10000) for the shuffle() after concat")
    if "order" in changes and any(isinstance(node, Mix) and node.spans_epochs for node in nodes):
        suggestions.append("give mix restart_schedule=True")
    if changes & {"operators", "blocks", "data"}:  # The inputs of a zip are its data.
        suggestions.append(
            "give seed=0 to each shuffle in an input of zip, and to each random operator in an "
            "input of mix, that has no seed"
        )
    if "operators" in changes:
        suggestions.append(
            "give separately=True to tokenize(completion=), and eos_id=1 to mlperf_targets and the "
            "C4 recipes"
        )
    if not suggestions:
        return ""
    return (
        " An earlier release saved it. If the pipeline and its data are unchanged, this gives "
        f"that release's stream: {'; '.join(suggestions)}."
    )
