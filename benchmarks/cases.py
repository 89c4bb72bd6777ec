"""All cases, by name."""

from benchmarks.images import cases as images
from benchmarks.operators import cases as operators
from benchmarks.tokens import cases as tokens
from benchmarks.transport import cases as transport

CASES = {
    case.name: case for module in (tokens, images, operators, transport) for case in module.CASES
}
