"""A module's text to a program that is ready to compile."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from lockstep_engine import mlir, xla
from lockstep_engine.entry import find_entry, flatten_tuples, result_names, returning
from lockstep_engine.lift import Check, lift, own_results
from lockstep_engine.refusal import Refusal, Unsupported
from lockstep_engine.xla import ir
from lockstep_schemas.dtypes import Array, TensorType

_COMMENT_OR_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_MLIR_START = re.compile(r'(?:\s|//[^\n]*)*+(?:module\s*[{@]|module\s+attributes\b|func\.func\b|sdy\.mesh\b|["#!])')
_HLO_SIGN = re.compile(r"\bHloModule\b|\bENTRY\b|=\s*\(*\s*\w+\[")
_ELIDED_HLO_CONSTANT = re.compile(r"%?([\w.-]+)\s*=[^=\n]*\bconstant\([^\n]*\.\.\.")
_SHARDED_OVER = re.compile(r"devices=\[([\d,]+)\]")
_PLACED_ON = re.compile(r"maximal device=(\d+)")
_MESH_AXIS = re.compile(r'"=(\d+)')


@dataclass(frozen=True)
class Program:
    module: ir.Module
    route: Literal["verbatim", "converted"]
    parameters: list[TensorType]
    """Those that the case must give."""
    lifted: list[Array]
    """The values of the parameters after them, which were constants of a self-checking module."""
    results: list[TensorType]
    result_names: list[str | None]
    own_results: int
    """How many of the results the module returned itself. The others are there to be checked."""
    checks: list[Check]


def load(source: bytes) -> Program:
    try:
        text = source.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal("the module is not UTF-8 text; give it as HLO text or StableHLO text") from None
    is_mlir = bool(_MLIR_START.match(text))
    module = _from_mlir(text) if is_mlir else _from_hlo(text)
    _need_one_device(_devices_wanted(module))
    entry = find_entry(module)
    flatten_tuples(entry)
    arguments = list(mlir.body(entry).arguments)
    returned = len(own_results(entry))
    lifted, checks = lift(module, entry)
    return Program(
        module=module,
        route="verbatim" if is_mlir else "converted",
        parameters=[mlir.tensor_type(each.type, f"parameter {i}") for i, each in enumerate(arguments)],
        lifted=lifted,
        results=[mlir.tensor_type(each.type, f"result {i}") for i, each in enumerate(returning(entry).operands)],
        result_names=result_names(entry),
        own_results=returned,
        checks=checks,
    )


def _from_mlir(text: str) -> ir.Module:
    if (at := _code(text).find("dense_resource<__elided__>")) >= 0:
        raise Refusal("a constant was left out when the module was printed", _code(text).count("\n", 0, at) + 1)
    return mlir.parse(text)


def _from_hlo(text: str) -> ir.Module:
    code = _code(text)
    if not _HLO_SIGN.search(code):
        start = code.strip().partition("\n")[0][:60]
        found = f"begins with {start!r}" if start else "is empty"
        raise Refusal(f"the module is neither HLO text nor StableHLO text: it {found}")
    if "..." in code and (elided := _ELIDED_HLO_CONSTANT.search(code)):
        raise Refusal(  # The parser would fill it with data of its own invention.
            f"constant {elided[1]} was printed as {{...}}, so its values are lost; "
            "dump the module again with --xla_dump_large_constants",
            code.count("\n", 0, elided.start()) + 1,
        )
    module = xla.parse_hlo(text)
    # These two are gone once the module is converted.
    _need_one_device(math.prod(map(int, re.findall(r"\b(?:replica_count|num_partitions)\s*=\s*(\d+)", code))))
    return mlir.parse(xla.convert_hlo(module))


def _code(text: str) -> str:
    """`text` without its comments and strings, line for line."""
    return _COMMENT_OR_STRING.sub(lambda found: "\n" * found[0].count("\n"), text)


def _devices_wanted(module: ir.Module) -> int:
    own = module.operation.attributes
    counts = [math.prod(own[name].value for name in ("mhlo.num_replicas", "mhlo.num_partitions") if name in own)]
    for op in mlir.walk(module.operation):
        if op.name == "sdy.mesh":
            counts.append(math.prod(map(int, _MESH_AXIS.findall(str(op.attributes["mesh"])))))
        for name in ("mhlo.sharding", "arg_attrs", "res_attrs"):
            if name in op.attributes:
                text = str(op.attributes[name])
                counts += [math.prod(map(int, tiles.split(","))) for tiles in _SHARDED_OVER.findall(text)]
                counts += [int(device) + 1 for device in _PLACED_ON.findall(text)]
    return max(counts)


def _need_one_device(count: int) -> None:
    """XLA would compile such a module for one device without complaint, and that is another program."""
    if count > 1:
        raise Unsupported(f"the module needs {count} devices, and a case runs on one")
