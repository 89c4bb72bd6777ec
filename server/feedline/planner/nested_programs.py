"""The compiled inputs of a composite source."""

from dataclasses import replace
from typing import Any

import msgspec

from feedline.core.interfaces import BlockContext, Reader
from feedline.core.table import Table
from feedline.ordering.nodes import Order
from feedline.planner.compiler import compile_tree, get_upstream
from feedline.planner.fingerprint import compute_identity


class NestedPrograms:
    """Compiles `trees`, and gives the identity of a source whose records are their rows.

    Attributes:
        programs: One for each of `trees`.
        upstreams: The chains of all `programs`, for `Reader.nested_upstreams`.
    """

    def __init__(self, trees: tuple[Order, ...]) -> None:
        self.programs = [compile_tree(tree) for tree in trees]
        self._chains = [chain for program in self.programs for chain in program.chains]
        self.upstreams = tuple(map(get_upstream, self._chains))

    def compute_fingerprint(self) -> tuple[str, Any]:
        """Returns the data digests of all inputs, and their other fingerprint parts but code."""
        identities = [compute_identity(program) for program in self.programs]
        sources = [source for identity in identities for source in identity.sources.values()]
        settings = [msgspec.structs.astuple(source)[1:-1] for source in sources]
        weights = [identity.weights for identity in identities]
        return "+".join(source.data for source in sources), (settings, weights)

    def digest_mtimes(self) -> str:
        """Returns a digest of the modification times of all inputs."""
        return "".join(program.digest_mtimes() for program in self.programs)

    def list_functions(self) -> list[Any]:
        """Returns the user code of all inputs."""
        return [function for chain in self._chains for function in chain.list_functions()]

    def compute_rows(self, input_index: int, selection: Reader, context: BlockContext) -> Table:
        """Returns some rows of an input that has one chain.

        Args:
            input_index: The index of the input.
            selection: The input's reader, restricted to the records of those rows.
            context: The context of the composite source's block.
        """
        (chain,) = self.programs[input_index].chains
        # The time of the nested stages counts as the composite source's read time.
        return replace(chain, reader=selection).compute(replace(context, stage_seconds={}))


class NestedReader(Reader):
    """A reader whose identity is that of its `inputs`."""

    def __init__(self, inputs: NestedPrograms) -> None:
        self.inputs = inputs
        self.nested_upstreams = inputs.upstreams

    def compute_fingerprint(self) -> tuple[str, Any]:
        return self.inputs.compute_fingerprint()

    def digest_mtimes(self) -> str:
        return self.inputs.digest_mtimes()

    def list_functions(self) -> list[Any]:
        return self.inputs.list_functions()
