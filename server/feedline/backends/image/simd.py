"""Explicit SIMD arithmetic for kernels whose loops LLVM would not vectorize.

A function marked `@vectorized` runs once, while the kernel that calls it is compiled. Its arguments
are symbolic, and arithmetic on them emits LLVM's portable vector instructions. So its loops are
unrolled, and it cannot branch on its arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic


def vectorized(function: Callable[..., Any]) -> Callable[..., int]:
    """Returns `function` as a Numba intrinsic.

    It receives each array as a Pointer and each integer as an int64 Vector, and may return one
    int64 Vector.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def wrap_argument(numba_type: Any, value: Any) -> Pointer | Vector:
            if isinstance(numba_type, numba.types.Array):
                array = context.make_array(numba_type)(context, builder, value)
                return Pointer(builder, array.data)
            return Vector(builder, context.cast(builder, value, numba_type, numba.int64))

        arguments = cgutils.unpack_tuple(builder, values[0])
        result = function(*map(wrap_argument, signature.args[0], arguments, strict=True))
        return ir.IntType(64)(0) if result is None else result.value

    def resolve_signature(context: Any, *numba_types: Any) -> Any:
        return numba.int64(numba.types.StarArgTuple.from_types(numba_types)), generate_code

    return intrinsic(resolve_signature)


def _make_operator(instruction: str) -> Callable[[Vector, Vector | int], Vector]:
    def emit_instruction(self: Vector, other: Vector | int) -> Vector:
        operand = other.value if isinstance(other, Vector) else self.value.type(other)
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, operand))

    return emit_instruction


@dataclass(frozen=True)
class Vector:
    """An LLVM `value`: one integer or a vector of them. Arithmetic is signed, and wraps around."""

    builder: Any
    value: Any

    __add__ = _make_operator("add")
    __sub__ = _make_operator("sub")
    __mul__ = __rmul__ = _make_operator("mul")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("ashr")

    def __len__(self) -> int:
        return self.value.type.count

    def cast(self, bits: int, signed: bool = False) -> Vector:
        """Returns the lanes truncated or extended to `bits`, with their sign if `signed`."""
        source, builder = self.value.type, self.builder
        is_vector = isinstance(source, ir.VectorType)
        target = ir.VectorType(ir.IntType(bits), source.count) if is_vector else ir.IntType(bits)
        if bits < (source.element if is_vector else source).width:
            return Vector(builder, builder.trunc(self.value, target))
        return Vector(builder, (builder.sext if signed else builder.zext)(self.value, target))

    def saturate(self, bits: int = 8) -> Vector:
        """Returns the lanes clamped and narrowed to uint8, or to int16 if `bits` is 16."""
        value, builder = self.value, self.builder
        for comparison, bound in zip("<>", {8: (0, 255), 16: (-32768, 32767)}[bits], strict=True):
            is_outside = builder.icmp_signed(comparison, value, value.type(bound))
            value = builder.select(is_outside, value.type(bound), value)
        return Vector(builder, value).cast(bits)

    def sum_pairs(self, even_weight: int, odd_weight: int) -> Vector:
        """Returns each pair of int16 lanes as a weighted int32 sum. On x86 this is `pmaddwd`."""
        wide, count = self.cast(32, signed=True), len(self)
        weights = wide.value.type([even_weight, odd_weight] * (count // 2))
        products = wide * Vector(self.builder, weights)
        return products.shuffle(range(0, count, 2)) + products.shuffle(range(1, count, 2))

    def broadcast(self, count: int) -> Vector:
        """Returns this integer in each of `count` lanes."""
        empty = ir.VectorType(self.value.type, 1)(None)
        single = self.builder.insert_element(empty, self.value, ir.IntType(32)(0))
        return Vector(self.builder, single).shuffle([0] * count)

    def shuffle(self, indices: Iterable[int], other: Vector | None = None) -> Vector:
        """Returns the lanes at `indices`. Those of `other` are numbered after this vector's."""
        indices = list(indices)
        mask = ir.VectorType(ir.IntType(32), len(indices))(indices)
        other = self if other is None else other
        return Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def to_big_endian_word(self) -> Vector:
        """Returns eight byte lanes as one integer, with the first as the most significant."""
        word = self.builder.bitcast(self.shuffle(range(7, -1, -1)).value, ir.IntType(64))
        return Vector(self.builder, word)

    def find_lane(self, value: int) -> Vector:
        """Returns the index of the first lane that equals `value`, or else the lane count."""
        builder = self.builder
        is_equal = builder.icmp_signed("==", self.value, self.value.type(value))
        bits = builder.bitcast(is_equal, ir.IntType(len(self)))
        return Vector(builder, builder.cttz(bits, cgutils.false_bit)).cast(64)


@dataclass(frozen=True)
class Pointer:
    """The LLVM `address` of a contiguous array. Offsets count elements, and are not checked."""

    builder: Any
    address: Any

    def add_offset(self, offset: Vector) -> Pointer:
        """Returns a pointer to the element at `offset`."""
        return Pointer(self.builder, self.builder.gep(self.address, [offset.value]))

    def load_scalar(self, offset: Vector) -> Vector:
        """Returns the unsigned element at `offset` as an int64."""
        return Vector(self.builder, self.builder.load(self.add_offset(offset).address)).cast(64)

    def load(self, offset: Vector, count: int) -> Vector:
        """Returns `count` elements from `offset` on."""
        return Vector(self.builder, self.builder.load(self._get_address(offset, count), align=1))

    def store(self, offset: Vector, vector: Vector) -> None:
        """Writes the lanes of `vector` from `offset` on."""
        self.builder.store(vector.value, self._get_address(offset, len(vector)), align=1)

    def _get_address(self, offset: Vector, count: int) -> Any:
        pointer_type = ir.VectorType(self.address.type.pointee, count).as_pointer()
        return self.builder.bitcast(self.add_offset(offset).address, pointer_type)


def sum_terms(initial: Vector, count: Vector, term: Callable[[Vector], Vector]) -> Vector:
    """Returns `initial + term(0) + ... + term(count - 1)`, computed by a loop at run time."""
    builder = initial.builder
    total = cgutils.alloca_once_value(builder, initial.value)
    with cgutils.for_range(builder, count.value) as loop:
        addend = term(Vector(builder, loop.index)).value
        builder.store(builder.add(builder.load(total), addend), total)
    return Vector(builder, builder.load(total))


def transpose_tiles(rows: Sequence[Vector]) -> list[Vector]:
    """Returns `rows` (2, 4, 8 or 16 vectors) with each of their adjacent squares transposed."""
    side, count = len(rows), len(rows[0])
    half = side // 2
    # Interleaving the upper rows with the lower ones rotates the bits of a cell's address by one.
    low = [lane - lane % side + lane % side // 2 + lane % 2 * count for lane in range(count)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [rows[y].shuffle(mask, rows[y + half]) for y in range(half) for mask in (low, high)]
    return list(rows)
