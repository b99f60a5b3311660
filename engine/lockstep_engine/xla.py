"""The one corner that touches jax and jaxlib's private modules, and that knows their versions.

Importing it reads the environment that `BuiltIn.environment` made. It is tested on jaxlib 0.10 to 0.12.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jaxlib
import jaxlib.lapack
import numpy as np
from jax._src.interpreters.mlir import make_ir_context
from jax.experimental.layout import Format, Layout
from jaxlib import _hlo, _jax
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from lockstep_engine.refusal import Refusal, Unsupported
from lockstep_schemas.dtypes import Array

__all__ = [
    "Device",
    "Executable",
    "convert_hlo",
    "ir",
    "load_lapack",
    "mlir_context",
    "parse_hlo",
    "run_passes",
]

JAX_VERSION: str = jax.__version__
JAXLIB_VERSION: str = jaxlib.__version__

_LACKS = re.compile(
    r"^UNIMPLEMENTED|No such compile option|No FFI handler|No registered implementation|failed to legalize"
    r"|(?i:unsupported|not supported|not implemented|unimplemented)"
)
_MOVES_DATA = re.compile(r"k(Parameter|Constant|Copy|Tuple|GetTupleElement|Broadcast|Bitcast|Reshape|Fusion)")


@contextmanager
def _as_refusal() -> Iterator[None]:
    """Turns XLA's errors into refusals, in its own words."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        message = str(error).strip()
        raise (Unsupported if _LACKS.search(message) else Refusal)(message) from None


@contextmanager
def mlir_context() -> Iterator[None]:
    """Where MLIR can be parsed and built. One for each job, since a context never frees a constant."""
    with make_ir_context(), ir.Location.unknown():
        yield


def run_passes(module: ir.Module, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def parse_hlo(text: str) -> Any:
    try:
        return _hlo.hlo_module_from_text(text)
    except jax.errors.JaxRuntimeError as error:
        # The parser tries several readings, and the last complaint is the one that got furthest.
        _, found, complaint = str(error).rpartition("was parsing ")
        place = re.match(r"(\d+):\d+: error: ", complaint) if found else None
        if place is None:
            raise Refusal(str(error).strip()) from None
        raise Refusal(complaint[place.end() :].rstrip(), line=int(place[1])) from None


def _entry_name(module: Any) -> str:
    return str(re.findall(r"^ENTRY (\S+)", module.to_string(_hlo.HloPrintOptions.short_parsable()), re.MULTILINE)[0])


def convert_hlo(module: Any) -> bytes:
    """StableHLO bytecode. Converting renames, folds, flattens tuples, and drops layouts and replica counts."""
    with _as_refusal():
        return bytes(_jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto()))


@dataclass(frozen=True)
class Executable:
    _loaded: Any
    _device: Any

    @property
    def memory_bytes(self) -> int:
        """What one execution needs, by the compiler's plan."""
        plan = self._loaded.get_compiled_memory_stats()
        sizes = (plan.argument_size_in_bytes, plan.output_size_in_bytes, plan.temp_size_in_bytes)
        return int(sum(sizes) - plan.alias_size_in_bytes)

    @property
    def is_constant(self) -> bool:
        """Whether the optimized program reads no argument and computes nothing."""
        module = self._loaded.hlo_modules()[0]
        computations = module.computations()
        entry = next(each for each in computations if each.name == _entry_name(module)).instructions()
        if any(each.opcode.name == "kParameter" and each.users() for each in entry):
            return False
        opcodes = {each.opcode.name for computation in computations for each in computation.instructions()}
        return "kConstant" in opcodes and all(map(_MOVES_DATA.fullmatch, opcodes))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with _as_refusal():
            layouts = self._loaded.get_parameter_layouts() if inputs else []
            arguments = [self._put(array, layout) for array, layout in zip(inputs, layouts, strict=True)]
            return [np.asarray(output) for output in self._loaded.execute(arguments)]

    def _put(self, array: Array, pjrt_layout: Any) -> Any:
        """An executable reads its argument in its own layout, whichever the argument has."""
        argument = jax.device_put(array, self._device)
        layout = Layout.from_pjrt_layout(pjrt_layout)
        if array.ndim > 1 and layout.major_to_minor != argument.format.layout.major_to_minor:
            return jax.device_put(argument, Format(layout, argument.sharding))
        return argument


class Device:
    """The first visible device of a platform, through its PJRT client."""

    def __init__(self, platform: str) -> None:
        self._device = jax.local_devices(backend=platform)[0]
        self.kind: str = self._device.device_kind
        self.runtime: str = " ".join(self._device.client.platform_version.split())

    def compile(self, module: ir.Module, options: Mapping[str, bool | int]) -> Executable:
        compile_options = _jax.CompileOptions()
        compile_options.env_option_overrides = list(options.items())
        compile_options.device_assignment = _jax.DeviceAssignment.create(np.array([[self._device.id]]))
        with _as_refusal():
            devices = _jax.DeviceList((self._device,))
            return Executable(self._device.client.compile_and_load(module, devices, compile_options), self._device)


@functools.cache
def load_lapack() -> None:
    """Without this a LAPACK call segfaults. It imports SciPy, so it waits for a module that makes one."""
    jaxlib.lapack._lapack.initialize()
