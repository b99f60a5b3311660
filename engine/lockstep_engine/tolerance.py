"""The bounds that an output is held to when its case names none."""

import numpy as np

from lockstep_engine import mlir
from lockstep_engine.xla import ir
from lockstep_schemas.comparison import Rule
from lockstep_schemas.dtypes import Array, TensorType

RELATIVE = {"f64": 1e-10, "f32": 1e-4, "f16": 1e-2, "bf16": 4e-2}
"""Narrower floats get one ULP."""
RELATIVE_AFTER_MATMUL = {"cuda": 1e-2, "rocm": 1e-2, "tpu": 4e-2}
"""For f32, where the hardware rounds a matmul's operands to TF32 or bf16. The figures are from simulation."""

_MOST_COPIED = 2**22
_MATMULS = ("dot", "dot_general", "convolution", "dynamic_conv")


def f32_bound(module: ir.Module, platform: str) -> float:
    """The relative bound for this module's f32 outputs on this platform."""
    if platform in RELATIVE_AFTER_MATMUL and any(map(_is_default_f32_matmul, mlir.walk(module.operation))):
        return RELATIVE_AFTER_MATMUL[platform]
    return RELATIVE["f32"]


def default_rule(expected: Array, f32: float = RELATIVE["f32"]) -> Rule:
    """A relative bound with a floor at the tensor's own scale. A fixed floor would pass every small output."""
    element = TensorType.of(expected).element
    if element.kind in ("bool", "integer"):
        return Rule(source="default")
    relative = (RELATIVE | {"f32": f32}).get(element.part.name)
    if relative is None:
        return Rule(source="default", ulp=1)
    parts = (expected.real, expected.imag) if element.kind == "complex" else (expected,)
    return Rule(source="default", rel=relative, rel_floor=[_median_magnitude(part) for part in parts])


def _is_default_f32_matmul(op: ir.Operation) -> bool:
    return (
        op.name.partition(".")[2] in _MATMULS
        and any(str(operand.type.element_type) in ("f32", "complex<f32>") for operand in op.operands)
        and "algorithm" not in op.attributes
        and not ("precision_config" in op.attributes and _all_high(op.attributes["precision_config"]))
    )


def _all_high(precisions: ir.ArrayAttr) -> bool:
    return len(precisions) > 0 and all("HIGH" in str(each) for each in precisions)


def _median_magnitude(values: Array) -> float:
    """Of those that are finite and not zero."""
    if values.size > _MOST_COPIED:
        middle = _middle_by_digits(values)
    elif (magnitudes := _magnitudes(values)).size:
        places = [(magnitudes.size - 1) // 2, magnitudes.size // 2]
        magnitudes.partition(places)
        middle = magnitudes[places].tolist()
    else:
        middle = [0, 0]
    low, high = map(float, np.array(middle, f"u{values.itemsize}").view(values.dtype))
    return low + (high - low) / 2  # Their sum can overflow, and an infinite bound passes anything.


def _magnitudes(values: Array) -> Array:
    """As their bits, which sort as they do."""
    unsigned = np.dtype(f"u{values.itemsize}")
    bits: Array = values.view(unsigned) & (np.iinfo(unsigned).max >> 1)
    counted: Array = bits[(bits != 0) & (bits < np.array(np.inf, values.dtype).view(unsigned))]
    return counted


def _middle_by_digits(values: Array) -> list[int]:
    """The two middle magnitudes, found 16 bits at a time, without a copy of the tensor."""
    prefixes, ranks = [0, 0], list[int]()
    for shift in range(8 * values.itemsize - 16, -1, -16):
        counts = {prefix: np.zeros(2**16, int) for prefix in prefixes}
        for chunk in np.nditer(values, ["external_loop", "buffered"], buffersize=_MOST_COPIED // 16):
            digits = _magnitudes(np.asarray(chunk)) >> shift
            for prefix, tally in counts.items():
                under = digits[digits >> 16 == prefix] & 0xFFFF if ranks else digits
                tally += np.bincount(under.astype(np.intp), minlength=2**16)
        if not ranks and not (total := int(counts[0].sum())):
            return [0, 0]
        ranks = ranks or [(total - 1) // 2, total // 2]
        for side, prefix in enumerate(prefixes):
            digit = int(np.searchsorted(np.cumsum(counts[prefix]), ranks[side], side="right"))
            ranks[side] -= int(counts[prefix][:digit].sum())
            prefixes[side] = prefix << 16 | digit
    return prefixes
