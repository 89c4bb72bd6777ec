"""Checks that a compute process runs the code, and reads the side inputs, of a job's version.

The process imports the user's modules for itself, possibly long after the front process did, and
its earlier jobs may have left values in them.
"""

import importlib
from collections.abc import Iterable
from typing import NamedTuple

from feedline.execution import recording
from feedline.execution.program import Program
from feedline.execution.recording import RecordingScope
from feedline.execution.side_inputs import SideInput, get_signature
from feedline.protocol.code import module_state
from feedline.protocol.code.graph import Address, CodeGraph
from feedline.protocol.errors import PipelineError, WorkerError


class StaleProcessError(WorkerError):
    """The process holds values from other jobs. The call must be repeated in a new one."""


class CodeRecord(NamedTuple):
    """A job's code as it was in the front process when the version was computed.

    Attributes:
        installed_packages: The packages that are identified by version rather than by code.
        digests: The digests of the functions, classes and variables that the job refers to.
        assignments: The module variables that a compute process must set.
        scope: The code whose reads are recorded as side inputs.
        changed_variables: The signatures of the environment variables that the front process set
            after the compute processes' environment was captured.
    """

    installed_packages: frozenset[str]
    digests: dict[Address, str]
    assignments: module_state.Assignments
    scope: RecordingScope
    changed_variables: dict[str, str | None]

    @classmethod
    def from_program(
        cls, program: Program, assignments: module_state.Assignments, changed_variables: set[str]
    ) -> CodeRecord:
        """Returns the record of `program`, with `assignments` and the `changed_variables`."""
        functions = [function for chain in program.chains for function in chain.list_functions()]
        graph, root = CodeGraph.from_functions(functions)
        digests = {
            address: digest
            for address, node in graph.list_imported_nodes(root).items()
            if (digest := graph.hash_local(node)) is not None
        }
        scope = RecordingScope.from_graph(graph)
        signatures = {
            name: get_signature("environment variable", name) for name in changed_variables
        }
        return cls(graph.installed_packages, digests, assignments, scope, signatures)


class Verifier:
    """Compares one compute process's modules and environment with its jobs' code records."""

    def __init__(self) -> None:
        # Computed before the first job that refers to the address runs, since its functions may
        # memoize values there.
        self._initial_digests: dict[Address, str | None] = {}
        self._assigned_addresses: set[Address] = set()
        self._has_loaded_job = False

    def apply_assignments(self, record: CodeRecord) -> None:
        """Sets the module variables of `record` that no earlier job has set."""
        pending = {
            address: value
            for address, value in record.assignments.items()
            if address not in self._assigned_addresses
        }
        module_state.apply_assignments(pending)
        self._assigned_addresses.update(pending)

    def verify_code(self, record: CodeRecord, job_key: str) -> None:
        """Checks the modules against `record`. Call it before any function of `job_key` runs.

        Raises:
            StaleProcessError: If earlier jobs may have left values that this one would read.
            PipelineError: If the modules of a new process differ from `record`.
        """
        retained_inputs = recording.list_retained_inputs(record.scope, job_key)
        if not all(side_input.is_current() for side_input in retained_inputs):
            raise StaleProcessError
        for module in sorted({address.module for address in record.digests}):
            importlib.import_module(module)
        graph = CodeGraph(record.installed_packages)
        for address in record.digests.keys() - self._initial_digests.keys():
            self._initial_digests[address] = graph.hash_local(graph.find_node(address))
        for address, digest in record.digests.items():
            if self._initial_digests[address] != digest:
                if self._has_loaded_job:
                    raise StaleProcessError
                raise PipelineError(
                    f"The {address.describe()} differs between the worker's processes. If the "
                    "code, or a file that it reads on import, was edited, restart the worker. If "
                    "the pipeline's function sets the value, pass it with functools.partial "
                    "instead. It must not depend on the clock, the process or the order of a set."
                )
        for function in graph.cached_functions:  # What they read on import was not recorded.
            function.cache_clear()
        self._has_loaded_job = True

    def verify_variables(self, record: CodeRecord, inputs: Iterable[SideInput]) -> None:
        """Checks the environment variables among `inputs` against `record`.

        Raises:
            PipelineError: If one was set only in the front process.
        """
        for side_input in inputs:
            expected = record.changed_variables.get(side_input.name, side_input.signature)
            if side_input.kind == "environment variable" and side_input.signature != expected:
                raise PipelineError(
                    f"The environment variable {side_input.name!r} was set while a pipeline was "
                    "built, but the processes that run its row functions do not see that. Pass "
                    "them the value with functools.partial."
                )
