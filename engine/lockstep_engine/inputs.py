"""A case's inputs, held against the module's parameters."""

from typing import Any

from lockstep_engine.literals import to_array
from lockstep_engine.refusal import Refusal, counted
from lockstep_schemas.dtypes import Array, TensorType


def bind_inputs(given: list[Any], parameters: list[TensorType]) -> list[Array]:
    """Each input as its parameter's type. XLA would take another type of the same size, and reinterpret it."""
    if len(given) != len(parameters):
        raise Refusal(f"the case gives {counted(len(given), 'input')}, but the module takes {listed(parameters)}")
    arrays = []
    for index, (tensor, parameter) in enumerate(zip(given, parameters, strict=True)):
        array = to_array(tensor, parameter, f"input {index}")
        found = TensorType.of(array)
        if found != parameter:
            fault = f"has shape {list(found.shape)}" if found.element == parameter.element else f"is {found}"
            raise Refusal(f"input {index} {fault}, but parameter {index} is {parameter}")
        arrays.append(array)
    return arrays


def listed(types: list[TensorType]) -> str:
    """`2: f32[2], s32[]`."""
    names = [*map(str, types[:8]), *(["..."] if len(types) > 8 else [])]
    return f"{len(types)}: {', '.join(names)}" if types else "none"
