"""Results that two correct backends may give differently, because the spec leaves an op's values open."""

from lockstep_engine import mlir, shapes
from lockstep_engine.entry import returning
from lockstep_engine.inline import is_shard_map
from lockstep_engine.xla import ir

_OPEN = (
    "stablehlo.rng",
    "stablehlo.rng_bit_generator",
    "mhlo.xla.rng_get_and_update_state",
    "mhlo.stochastic_convert",
    "ApproxTopK",
)


def open_results(entry: ir.Operation) -> dict[int, str]:
    """The results of a function that makes no calls which such an op reaches, each with the op's name."""
    reached = open_values(entry)
    return {index: reached[value] for index, value in enumerate(returning(entry).operands) if value in reached}


def open_values(entry: ir.Operation) -> dict[ir.Value, str]:
    """Likewise, of all its ops."""
    reached: dict[ir.Value, str] = {}
    for op in mlir.children(entry):
        inside = list(mlir.walk(op))  # A loop or a branch counts as one op.
        if any(map(is_shard_map, inside)):
            inside += [each for body in mlir.children(entry.parent) if body != entry for each in mlir.walk(body)]
        causes = [name for each in inside if (name := _openness(each))]
        if reached:
            causes += [reached[value] for each in inside for value in each.operands if value in reached]
        if causes:
            reached |= dict.fromkeys(op.results, causes[0])
    return reached


def _openness(op: ir.Operation) -> str | None:
    if mlir.kind(op) in _OPEN:
        return mlir.kind(op).partition(".")[2] or mlir.kind(op)
    if op.name == "stablehlo.sort" and len(op.operands) > 1 and mlir.attribute_text(op, "is_stable") != "true":
        compared = [mlir.element_or_none(left.type) for left in list(mlir.body(op).arguments)[::2] if [*left.uses]]
        length = shapes.extent(op.operands[0].type)[(mlir.integers(op, "dimension") or [-1])[0]]
        if len(compared) < len(op.operands) and 2 ** sum(each.bits if each else 64 for each in compared) < length:
            return "an unstable sort, whose keys must tie"
    return None
