"""Formats a program as the text of `Pipeline.explain()`."""

from feedline.execution.program import Program
from feedline.ordering import mixture
from feedline.ordering.nodes import Batches, Bucket, Merge, Mix, Order, Scan
from feedline.planner.logical_plan import list_input_names


def explain_program(program: Program) -> str:
    """Returns the order tree of `program`, followed by the stages of each of its chains."""
    lines = ["Order, on every host:", *_format_tree(program.order, "  ", "")]
    for index, chain in enumerate(program.chains):
        block_count = chain.reader.partition.block_count
        unit = "block" if block_count == 1 else "blocks"
        lines.append(f"Source {index}, on workers, in {block_count} {unit}:")
        lines += [f"  {line}" for line in chain.describe()]
    return "\n".join(lines)


def _format_tree(node: Order, indent: str, label: str) -> list[str]:
    lines = [f"{indent}{label}{_describe_node(node)}"]
    for child, name in zip(node.inputs, list_input_names(node), strict=False):
        lines += _format_tree(child, indent + "  ", "".join(f"{part}: " for part in name))
    return lines


def _describe_node(node: Order) -> str:
    match node:
        case Scan():
            sources = " and ".join(f"source {index}" for index in node.sources)
            return sources if node.seed is None else f"{sources}, shuffled across blocks"
        case Mix():
            phases = (
                f"from row {row}: "
                + ", ".join(f"{weight / mixture.SCALE:.4g}" for weight in weights)
                for row, weights in node.schedule
            )
            return f"mix({'; '.join(phases)})"
        case Bucket():
            widths = node.buckets.widths or f"fitted to the data, up to {node.buckets.limit}"
            return f"bucket(lengths {widths}, buffer_size={node.size})"
        case Merge():
            return "concat, with each input spread over the whole epoch"
        case Batches():
            name = "batch"
        case _:
            name = type(node).__name__.lower()
    settings = node.get_stored_settings().items()
    arguments = (f"{key}={value}" for key, value in settings if key != "type" and value)
    return f"{name}({', '.join(arguments)})"
