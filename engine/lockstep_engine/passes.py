"""`compile.passes`: which of XLA's passes a module goes through, and by which route it gets to them."""

import difflib
import functools
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from lockstep_engine import mlir, xla
from lockstep_engine.load import Program
from lockstep_engine.plain import changes_layout
from lockstep_engine.refusal import Refusal, Unsupported
from lockstep_engine.xla import Device, Devices, Hlo
from lockstep_schemas.case import GPU_PLATFORMS, Compile, SomePasses

_LEFT_BY_A_COMPILER = {
    "a GPU": (GPU_PLATFORMS, re.compile(r"fingerprint_before_lhs|operation_queue_id|scheduling_name=|kind=kInput")),
    "a TPU": (("tpu",), re.compile(r"\{[\d,]*:[^{}]*T\(")),
    "the CPU": (("cpu",), re.compile(r"outer_dimension_partitions|xla_cpu_small_call|__ynn_fusion")),
}
_GPU_FUSION = re.compile(r"%?([\w.-]+) = [^=\n]* fusion\(.*kind=kCustom.*\s*.*(?:fusion_backend_config|num_warps)")
_DISSOLVE = {"parameter", "constant", "tuple", "get-tuple-element", "call", "broadcast", "reshape", "copy", "bitcast"}
_LAYOUT = re.compile(r"\]\{([\d,]+)")
_PROBE = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"


def runs_as_written(wanted: Compile, program: Program, platform: str) -> bool:
    hlo = program.source.hlo
    if hlo and platform not in GPU_PLATFORMS and (fusion := _GPU_FUSION.search(hlo.text)):
        raise Unsupported(f"{fusion[1]} is a custom fusion for a GPU; give the module's form before optimizations")
    if wanted.passes is None and hlo and hlo.is_scheduled:
        for target, (platforms, sign) in _LEFT_BY_A_COMPILER.items():
            if platform not in platforms and sign.search(hlo.text):
                raise Unsupported(
                    f"the module is optimized for {target} already; give its form before optimizations, "
                    "or compile it again with `passes: default`"
                )
        return True
    return wanted.passes == "none"


def as_written(program: Program) -> Hlo:
    if program.source.hlo is None:
        return Hlo.from_stablehlo(program.module)
    if program.platforms or program.checks:
        raise Unsupported("HLO with a platform index or checks has to be rewritten, so it cannot run with no passes")
    return program.source.hlo


def check_conversion(wanted: Compile, program: Program) -> None:
    """Refuses HLO that would be another program once converted, as far as this case is concerned."""
    advice = "`compile: {passes: none}` runs it as written"
    if refusal := program.source.unconverted:
        raise type(refusal)(f"{refusal} (in converting the module to StableHLO; {advice})", refusal.line)
    if any(map(changes_layout, mlir.walk(program.module.operation))):
        raise Unsupported(f"a bitcast between layouts does not survive the conversion to StableHLO; {advice}")
    hlo = program.source.hlo
    if hlo is None or not isinstance(wanted.passes, SomePasses):
        return
    layouts = (list(map(int, each.split(","))) for each in _LAYOUT.findall(hlo.text))
    if "layout-assignment" in wanted.passes.skip and any(each != sorted(each, reverse=True) for each in layouts):
        raise Unsupported(f"converting to StableHLO drops the layouts that layout-assignment is to leave; {advice}")
    kept = Hlo.from_stablehlo(program.module).opcodes
    if lost := sorted((hlo.opcodes - kept).keys() - _DISSOLVE):
        raise Unsupported(f"converting to StableHLO rewrites the module's {lost[0]} before any pass; {advice}")


def skipping(wanted: Compile, device: Device, devices: Devices) -> dict[str, str]:
    """The option that leaves passes out. XLA would accept any name."""
    if not isinstance(wanted.passes, SomePasses):
        return {}
    known = pass_names(device, devices, tuple(wanted.options.items()))
    for name in wanted.passes.skip:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=3)
            advice = f"; did you mean {' or '.join(near)}?" if near else ""
            raise Refusal(f"compile.passes names {name}, which this backend never runs{advice}")
    return {"xla_disable_hlo_passes": ",".join(wanted.passes.skip)}


@functools.lru_cache(maxsize=16)
def pass_names(device: Device, devices: Devices, options: tuple[tuple[str, bool | int], ...] = ()) -> list[str]:
    """In the order of their first run. XLA tells them only in the names of the files that it dumps."""
    with tempfile.TemporaryDirectory() as folder:
        dumping: dict[str, bool | str] = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": ".+",
            "xla_dump_hlo_as_text": True,
        }
        with suppress(Refusal), xla.mlir_context():
            device.compile(mlir.parse(_PROBE), {**dict(options), **dumping}, devices)
        found = (re.search(r"\.after_(.+)\.before_", path.name) for path in sorted(Path(folder).iterdir()))
        return list(dict.fromkeys(each[1] for each in found if each and each[1] != "pipeline-start"))
