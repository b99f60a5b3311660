"""Whether an op that adds many terms is off by rounding alone. The spec leaves their order open."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from lockstep_engine import effort, mlir
from lockstep_engine.explain.lab import Lab
from lockstep_engine.explain.pieces import Piece
from lockstep_engine.generate import generate
from lockstep_engine.needs import Need
from lockstep_schemas.dtypes import Array, TensorType, element_type

_SUMS = ("dot_general", "convolution", "reduce", "reduce_window", "scatter")
_LEAST_TERMS = 3


def rounded_terms(lab: Lab, alone: Piece) -> int | None:
    """How many terms it has, if its error is within their worst case, and it is exact where nothing is rounded."""
    graph = alone.graph
    op, elements = graph.ops[-1], {graph.type(ref).element for ref in graph.results}
    adds = all(each.name in ("stablehlo.add", "stablehlo.return") for each in mlir.children(op))
    if (
        op.name.partition(".")[2] not in _SUMS
        or not adds
        or [each.kind for each in elements] not in (["float"], ["complex"])
    ):
        return None
    terms, epsilon = effort.terms(op), float(ml_dtypes.finfo(elements.pop().dtype).eps)
    ours, theirs = lab.on_backend(alone.case).outputs, lab.on_reference(alone.case)
    magnitudes = lab.on_reference(_on(alone, [np.abs(each).astype(each.dtype) for each in alone.inputs]).case)
    if terms < _LEAST_TERMS or not (ours and theirs and magnitudes):
        return None
    got, wanted, total = (each[0].astype(complex) for each in (ours, theirs, magnitudes))
    with np.errstate(all="ignore"):
        if not (
            (got == wanted)
            | np.isnan(wanted + got) & np.isnan(wanted)
            | (np.abs(got - wanted) <= terms * epsilon * total.real)
        ).all():
            return None
    # A sum of n signs stays near the root of n, and a float holds integers up to 1 / epsilon.
    density = min(1.0, (4 * epsilon) ** -2 / terms)
    exact = _on(alone, [_signs(each, density, index) for index, each in enumerate(alone.inputs)]).case
    ours, theirs = lab.on_backend(exact).outputs, lab.on_reference(exact)
    return terms if ours and theirs and np.array_equal(ours[0], theirs[0]) else None


def _on(piece: Piece, floats: list[Array]) -> Piece:
    """Indices stay as they are."""
    pairs = zip(floats, piece.inputs, strict=True)
    return replace(
        piece,
        inputs=[np.asarray(new) if TensorType.of(old).element.part.kind == "float" else old for new, old in pairs],
    )


def _signs(like: Array, density: float, stream: int) -> Array:
    """-1, 0 and 1. A scalar is where the sum starts."""
    drawn = generate(TensorType(element_type("u32"), like.shape), Need(), "wide", 0, stream)
    signs = np.where(drawn % 1024 < density * 1024, np.where(drawn & 1024, 1, -1), 0)
    return (signs if like.ndim else np.zeros(())).astype(like.dtype)
