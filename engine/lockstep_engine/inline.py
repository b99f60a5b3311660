"""Replaces calls by the bodies of their functions. jaxlib's own inliner leaves `func.call` alone."""

from lockstep_engine import mlir
from lockstep_engine.entry import functions, returning
from lockstep_engine.refusal import Refusal
from lockstep_engine.xla import ir


def callee_name(op: ir.Operation) -> str | None:
    return mlir.text_attribute(op, "callee") if op.name == "func.call" else None


def inline_calls(module: ir.Module, entry: ir.Operation) -> None:
    """Inlines every call that `entry` reaches, and erases the functions that this leaves unused."""
    by_name = functions(module)
    inlined = set()

    def expand(within: ir.Operation, callers: tuple[str, ...]) -> None:
        for call in [op for op in mlir.walk(within) if callee_name(op) in by_name]:
            name = str(callee_name(call))
            if name in callers:
                raise Refusal(f"@{name} calls itself, and XLA has no recursion", mlir.line_of(call.location))
            copy = by_name[name].clone(ip=False).operation
            expand(copy, (*callers, name))
            splice(copy, call)
            inlined.add(name)

    expand(entry, ("main",))
    named = {mlir.text_attribute(op, "decomposition") for op in mlir.walk(module.operation)}
    named |= {callee_name(op) for name, kept in by_name.items() if name not in inlined for op in mlir.walk(kept)}
    if named.isdisjoint(inlined):
        for name in inlined:
            by_name[name].erase()


def splice(owner: ir.Operation, place: ir.Operation) -> None:
    """Moves the body of `owner` to where `place` is, with its operands as arguments, and erases `place`."""
    for argument, operand in zip(mlir.body(owner).arguments, place.operands, strict=True):
        argument.replace_all_uses_with(operand)
    for result, value in zip(place.results, returning(owner).operands, strict=True):
        result.replace_all_uses_with(value)
    for op in mlir.children(owner)[:-1]:
        op.move_before(place)
    returning(owner).erase()
    place.erase()
