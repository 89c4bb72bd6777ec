"""The identity of a program. Saved states contain it, so what it covers must not change."""

import sys
from typing import Any

from feedline.core import digesting
from feedline.execution.chain import OpenChain
from feedline.execution.program import Program
from feedline.ordering.nodes import Mix, Order, Scan
from feedline.ordering.plan import Fingerprint, Identity


def compute_identity(program: Program) -> Identity:
    """Returns digests of everything that the stream of `program` depends on."""
    order_paths = _collect_order_paths(program.order, ())
    sources, libraries = {}, set[str]()
    for index, chain in enumerate(program.chains):
        data_digest, block_settings = chain.reader.compute_fingerprint()
        code_digest, code_libraries = digesting.digest_code(chain.list_functions())
        libraries.update(code_libraries)
        libraries.update(*(operator.list_libraries() for operator in chain.operators))
        sources[chain.label] = Fingerprint(
            data_digest,
            digesting.digest_data([block_settings]),
            digesting.digest_data(_list_stored_stages(chain)),
            digesting.digest_data(order_paths[index]),
            code_digest,
        )
    input_indices = [
        operator.mix_input_index
        for chain in program.chains
        for operator in chain.operators
        if operator.mix_input_index is not None
    ]
    mixes = [(node.names, node.schedule) for node in program.order.walk() if isinstance(node, Mix)]
    versions = digesting.get_versions(libraries)
    if any(chain.list_functions() for chain in program.chains):
        versions["python"] = "{}.{}".format(*sys.version_info)
    return Identity(sources, digesting.digest_data([mixes, input_indices]), versions)


def _list_stored_stages(chain: OpenChain) -> list[tuple[str, dict[str, Any], str]]:
    """Returns the name, arguments and salt of each stage, as fingerprints contain them."""
    stored_stages = []
    for index, (operator, salt, scopes) in enumerate(chain.stages):
        downstream = chain.operators[index + 1 :]
        # A random scope counts only if the draws can change which row a saved position refers to.
        if scopes.seeded and any(later.affects_order for later in (operator, *downstream)):
            salt += f"@{scopes.seeded}"
        salt += operator.get_fingerprint_suffix(downstream)
        stored_stages.append((operator.name, operator.get_stored_arguments(), salt))
    return stored_stages


def _collect_order_paths(node: Order, path: tuple[Any, ...]) -> dict[int, tuple[Any, ...]]:
    """Returns, by source index, the settings of the nodes from the root down, without weights."""
    path = (*path, node.get_stored_settings())
    if isinstance(node, Scan):
        return dict.fromkeys(node.sources, path)
    paths: dict[int, tuple[Any, ...]] = {}
    for child in node.inputs:
        paths |= _collect_order_paths(child, path)
    return paths
