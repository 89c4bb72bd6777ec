"""Bytecode in a form that does not depend on comments, docstrings or line breaks."""

import bisect
import dis
import inspect
from types import CodeType
from typing import Any, NamedTuple

_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_METADATA_NAMES = {"__doc__", "__firstlineno__", "__qualname__"}
# The compiler fuses these pairs only if both are on one line.
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_JUMPS, _LOCALS, _CONSTANTS = set(dis.hasjump), {*dis.haslocal, *dis.hasfree}, set(dis.hasconst)
_SEMANTIC_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


class Instruction(NamedTuple):
    """A bytecode instruction, with its argument resolved."""

    opname: str
    value: Any  # The resolved argument: a name, a constant or an operator.
    offset: int
    opcode: int


def list_instructions(code: CodeType) -> list[Instruction]:
    """Returns the instructions of `code`, without padding and metadata. Fused ones are split."""
    result: list[Instruction] = []
    for instruction in dis.get_instructions(code):
        opname, opcode, offset = instruction.opname, instruction.opcode, instruction.offset
        if opname in _FUSED:
            pairs = zip(_FUSED[opname], instruction.argval, strict=True)
            result += [Instruction(name, value, offset, opcode) for name, value in pairs]
        elif opname == "STORE_NAME" and instruction.argval in _METADATA_NAMES:
            result.pop()  # The constant that it stores.
        elif opname == "LOAD_COMMON_CONSTANT" and instruction.argrepr == "None":  # Since 3.15.
            result.append(Instruction("LOAD_CONST", None, offset, opcode))
        elif opname not in _PADDING:
            opname = opname.removesuffix("_BORROW")
            # The argval of COMPARE_OP and a few others omits flags that are in the argrepr.
            is_resolved = opcode in _JUMPS | _LOCALS | _CONSTANTS or opcode in dis.hasname
            is_resolved |= opname == "LOAD_SMALL_INT"
            value = instruction.argval if is_resolved else instruction.arg
            result.append(Instruction(opname, value, offset, opcode))
    return result


def normalize_code(code: CodeType) -> list[Any]:
    """Returns builtin values that determine what `code` computes. Nested code is included."""
    instructions = list_instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    local_indices: dict[str, int] = {name: index for index, name in enumerate(code.co_freevars)}
    parameter_count = code.co_argcount + code.co_kwonlyargcount
    variadic_count = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    for name in code.co_varnames[: parameter_count + variadic_count]:
        local_indices.setdefault(name, len(local_indices))
    steps: list[Any] = []
    for opname, value, _, opcode in instructions:
        if opcode in _JUMPS:
            value = bisect.bisect_left(offsets, value)
        elif opcode in _LOCALS:
            value = local_indices.setdefault(value, len(local_indices))
        elif isinstance(value, CodeType):
            value = normalize_code(value)
        steps += (opname, value)
    handlers = [
        (*(bisect.bisect_left(offsets, offset) for offset in entry[:3]), *entry[3:])
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    # With several parameters, their names decide which one a keyword argument is bound to.
    parameters = code.co_varnames[:parameter_count] if parameter_count > 1 else ()
    return [steps, handlers, code.co_argcount, parameters, code.co_flags & _SEMANTIC_FLAGS]
