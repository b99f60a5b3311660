"""Compiles HLO as it is written. jaxlib's compile call takes only MLIR, and converting would change it.

A stub of the same signature goes through the passes, and XLA's transform hook swaps the module in after them.
"""

from jax._src.lib import _xla
from jaxlib.mlir import ir

from lockstep_engine.refusal import Unsupported
from lockstep_engine.xla.device import Device, Devices, Executable, Options
from lockstep_engine.xla.hlo import Hlo
from lockstep_engine.xla.versions import JAXLIB_VERSION, TRANSFORM_STAGE

_HOOK = "lockstep"
_PASSES_AFTER_THE_HOOK = "dce,cse_barrier_expander,tuple-simplifier"
_PACKAGING = ("fusion", "parameter")
"""The CPU emits code only for fusions, so the hook wraps each lone op in one."""


def compile_verbatim(device: Device, hlo: Hlo, options: Options, devices: Devices) -> Executable:
    if device.platform != "cpu":
        raise Unsupported(f"HLO can be compiled as written only for the CPU, not for {device.platform}")
    hlo = hlo.unpacked()
    stub, tupled = hlo.stub()
    if TRANSFORM_STAGE == 1 and not hlo.is_scheduled:
        _schedule(hlo)
    _xla.register_xla_transform(_HOOK, TRANSFORM_STAGE, lambda _: hlo.proto)
    try:
        options = {**options, "xla_disable_hlo_passes": _PASSES_AFTER_THE_HOOK}
        executable = device.compile(ir.Module.parse(stub), options, devices, tupled=tupled)
    finally:
        _xla.clear_xla_transform(_HOOK, TRANSFORM_STAGE)
    given, compiled = hlo.opcodes, executable.optimized.opcodes
    if changed := [op for op in (given - compiled) + (compiled - given) if op not in _PACKAGING]:
        raise Unsupported(f"jaxlib {JAXLIB_VERSION} did not leave the module as written: it changed {changed[0]}")
    return executable


def _schedule(hlo: Hlo) -> None:
    schedule = hlo.module.create_empty_schedule()
    for computation in hlo.module.make_nonfusion_computations():
        schedule.set_sequence(computation, computation.instructions())
    hlo.module.set_schedule(schedule)
