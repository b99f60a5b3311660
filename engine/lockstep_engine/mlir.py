"""Reading MLIR: its ops, their places, and its types and constants as ours."""

import re
from collections.abc import Iterator

import numpy as np

from lockstep_engine.refusal import Refusal, Unsupported
from lockstep_engine.xla import ir
from lockstep_schemas.dtypes import ELEMENT_TYPES, Array, ElementType, TensorType

_ELEMENTS = {element.mlir_name: element for element in ELEMENT_TYPES}
_PLACE = re.compile(r'"-":(\d+):\d+')
_DENSE = re.compile(r"dense<([^>]*)>")
_SCALAR = re.compile(r"[^\[\](),\s]+")


def parse(source: str | bytes) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise Refusal(str(error)) from None
        first = error.error_diagnostics[0]
        if line := line_of(first.location):
            raise Refusal(first.message, line) from None
        name = re.match(r'loc\("([^"]+)"', str(first.location))  # What is left of an HLO instruction.
        raise Refusal(f"{name[1]}: {first.message}" if name else first.message) from None


def line_of(location: ir.Location) -> int | None:
    """The line in the module's text, unless a `loc(...)` there has replaced it."""
    found = _PLACE.search(str(location))
    return int(found[1]) if found else None


def children(op: ir.Operation) -> list[ir.Operation]:
    return [child.operation for region in op.regions for block in region.blocks for child in block.operations]


def walk(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op` and all inside it, in the order of the text."""
    pending = [op]
    while pending:
        yield (op := pending.pop())
        pending += reversed(children(op))


def body(function: ir.Operation) -> ir.Block:
    return function.regions[0].blocks[0]


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that gives `value`. None for an argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def text_attribute(op: ir.Operation, name: str) -> str | None:
    """The value of a string or symbol attribute."""
    return str(op.attributes[name].value) if name in op.attributes else None


def call_target(op: ir.Operation) -> str | None:
    """What a custom call calls, in whichever dialect it is written."""
    return text_attribute(op, "call_target_name")


def tensor_type(type_: ir.Type, what: str) -> TensorType:
    """The type of a value that must cross between host and device."""
    if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in _ELEMENTS:
        raise Unsupported(f"{what} is {type_}, and only tensors of numbers can be given or compared")
    if not type_.has_static_shape:
        raise Unsupported(f"{what} is {type_}, and only static shapes can be given or compared")
    return TensorType(_ELEMENTS[str(type_.element_type)], tuple(type_.shape))


def is_plain_constant(op: ir.Operation | None) -> bool:
    """Whether `constant_value` can read `op`."""
    return (
        op is not None
        and op.name in ("stablehlo.constant", "chlo.constant")
        and str(op.result.type.element_type) in _ELEMENTS
    )


def constant_value(op: ir.Operation) -> Array:
    """A constant's exact bits. They are read from its text, as the bindings refuse bf16, f8, i4 and complex."""
    type_ = tensor_type(op.result.type, "a constant")
    found = _DENSE.search(op.get_asm(print_generic_op_form=True, use_local_scope=True, assume_verified=True))
    if found is None:
        raise Unsupported("a constant is not written as dense<...>", line_of(op.location))
    text, size = found[1], int(np.prod(type_.shape))
    if text.startswith('"0x'):
        flat = _from_hex(bytes.fromhex(text[3:-1]), type_.element, size)
    else:
        parts = [_scalar(token, type_.element.part) for token in _SCALAR.findall(text)]
        flat = np.frombuffer(b"".join(parts), type_.element.dtype)
    return np.broadcast_to(flat, size).reshape(type_.shape)  # One value stands for all: a splat.


def _from_hex(data: bytes, element: ElementType, size: int) -> Array:
    if element.kind == "bool" and len(data) < size:  # Older MLIR packs eight to a byte.
        return np.unpackbits(np.frombuffer(data, np.uint8), count=size, bitorder="little").astype(bool)
    return np.frombuffer(data, element.dtype)


def _scalar(token: str, element: ElementType) -> bytes:
    """MLIR prints a float in decimal only where that reads back exactly, and otherwise as its bits."""
    if element.kind == "float" and token.startswith("0x"):
        return int(token, 16).to_bytes(element.dtype.itemsize, "little")
    value = token == "true" if element.kind == "bool" else float(token) if element.kind == "float" else int(token)
    return np.array(value, element.dtype).tobytes()
