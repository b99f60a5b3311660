"""What a case may ask of a runner. Options can name paths to write and load, and custom calls can be any code."""

import difflib
import re
from collections.abc import Mapping

from lockstep_engine import mlir, xla
from lockstep_engine.refusal import Refusal, Unsupported
from lockstep_engine.xla import ir

OPTIONS: dict[str, type[bool] | type[int]] = {
    "xla_allow_excess_precision": bool,
    "xla_backend_optimization_level": int,
    "xla_llvm_disable_expensive_passes": bool,
    "xla_cpu_enable_fast_math": bool,
    "xla_cpu_enable_fast_min_max": bool,
    "xla_cpu_enable_platform_dependent_math": bool,
    "xla_cpu_fast_math_honor_division": bool,
    "xla_cpu_fast_math_honor_functions": bool,
    "xla_cpu_fast_math_honor_infs": bool,
    "xla_cpu_fast_math_honor_nans": bool,
    "xla_cpu_multi_thread_eigen": bool,
    "xla_cpu_prefer_vector_width": int,
    "xla_cpu_strict_dot_conv_math": bool,
    "xla_gpu_autotune_level": int,
    "xla_gpu_cublas_fallback": bool,
    "xla_gpu_deterministic_ops": bool,
    "xla_gpu_disable_gpuasm_optimizations": bool,
    "xla_gpu_enable_cublaslt": bool,
    "xla_gpu_enable_fast_min_max": bool,
    "xla_gpu_enable_triton_gemm": bool,
    "xla_gpu_exclude_nondeterministic_ops": bool,
    "xla_gpu_triton_gemm_any": bool,
}
_WITHOUT_EFFECT = {
    "xla_cpu_max_isa": "use the backends cpu-avx2 and cpu-sse4",
    "xla_cpu_ftz": "the CPU always flushes subnormals",
}

_REWRITTEN_BY_XLA = re.compile(
    r"Sharding|SPMD(FullToShard|ShardToFull)Shape|xla\.sdy\.\w+|LayoutConstraint|annotate_device_placement"
    r"|AllocateBuffer|TopK|ApproxTopK|mhlo\.(topk|erf|tan|acosh?|asinh?|atanh|cosh|sinh)"
    r"|Eigh|Qr|LuDecomposition|ProductOfElementaryHouseholderReflectors"
)
_JAXLIB_KERNELS = {
    "cpu": re.compile(r"lapack_[sdcz]\w+_ffi|tridiagonal_solve_perturbed_ffi|cpu_(digamma|lgamma)_ffi"),
    "cuda": re.compile(
        r"cusolver_\w+_ffi|cusparse_gtsv2_ffi|cu_lu_pivots_to_permutation"
        r"|cu_(cholesky_update|threefry2x32|digamma|lgamma)_ffi"
    ),
    "rocm": re.compile(
        r"hipsolver_\w+_ffi|hipsparse_gtsv2_ffi|hip_lu_pivots_to_permutation"
        r"|hip_(cholesky_update|threefry2x32|digamma|lgamma)_ffi"
    ),
}
_BELONGS_TO = {
    "cpu": ("lapack_", "blas_", "cpu_", "ducc_", "__onednn", "tridiagonal_solve_perturbed"),
    "cuda": ("cusolver", "cusparse", "cublas", "cudnn", "cu_", "__cu", "mosaic_gpu", "CuteDSL"),
    "rocm": ("hipsolver", "hipsparse", "hipblas", "hip_", "miopen"),
    "tpu": ("tpu_",),
}
_HOST_TRANSFERS = ("infeed", "outfeed", "send", "recv")
_NO_HOST = "waits for a host or a peer that a case does not have"


def check_options(options: Mapping[str, bool | int]) -> None:
    for name, value in options.items():
        if name in _WITHOUT_EFFECT:
            raise Unsupported(f"compile option {name} would be accepted and have no effect: {_WITHOUT_EFFECT[name]}")
        if name not in OPTIONS:
            near = difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0.85)
            advice = f"did you mean {near[0]}?" if near else "an operator can set it in a worker's XLA_FLAGS"
            raise Unsupported(f"compile option {name} is not on the allow-list; {advice}")
        if type(value) is not OPTIONS[name]:
            wanted = "true or false" if OPTIONS[name] is bool else "an integer"
            raise Refusal(f"compile option {name} must be {wanted}")


def admit_ops(module: ir.Module, platform: str, *, interpreted: bool = False) -> None:
    """Refuses the ops that reach outside the program, and readies the kernels that are allowed."""
    ops = list(mlir.walk(module.operation))
    # Upstream's tests of several processes. They bring their own infeed, and send to one another.
    if processes := [op for op in ops if op.name == "interpreter.run_parallel"]:
        if not interpreted:
            raise Unsupported(
                "interpreter.run_parallel runs only on the interpreter", mlir.line_of(processes[0].location)
            )
        return
    for op in ops:
        if op.name.partition(".")[2] in _HOST_TRANSFERS:
            raise Unsupported(f"{op.name} {_NO_HOST}", mlir.line_of(op.location))
        if (target := mlir.call_target(op)) is not None:
            _admit_call(target, platform, mlir.line_of(op.location))


def admit_hlo(hlo: xla.Hlo, platform: str) -> None:
    """Likewise, for a module that is not converted."""
    for name in _HOST_TRANSFERS:
        if name in hlo.opcodes:
            raise Unsupported(f"{name} {_NO_HOST}")
    for target in re.findall(r'custom_call_target="((?:[^"\\]|\\.)*)"', hlo.text):
        _admit_call(target, platform, None)


def _admit_call(target: str, platform: str, line: int | None) -> None:
    if _REWRITTEN_BY_XLA.fullmatch(target):
        return
    if platform in _JAXLIB_KERNELS and _JAXLIB_KERNELS[platform].fullmatch(target):
        if platform == "cpu":
            xla.load_lapack()
        return
    owner = next((name for name, prefixes in _BELONGS_TO.items() if target.startswith(prefixes)), platform)
    if owner == platform:
        raise Unsupported(f"custom call {target} is not on the allow-list", line)
    raise Unsupported(
        f"custom call {target} is a kernel for {owner}, not {platform}; export the function for all platforms, "
        "as lockstep.case_from_jax does",
        line,
    )
