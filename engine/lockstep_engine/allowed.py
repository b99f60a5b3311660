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
_HOST_TRANSFERS = ("infeed", "outfeed", "send", "recv")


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


def admit_ops(module: ir.Module, platform: str) -> None:
    """Refuses the ops that reach outside the program, and readies the kernels that are allowed."""
    for op in mlir.walk(module.operation):
        if op.name.partition(".")[2] in _HOST_TRANSFERS:
            raise Unsupported(f"{op.name} waits for a host that a case does not have", mlir.line_of(op.location))
        target = mlir.call_target(op)
        if target is None or _REWRITTEN_BY_XLA.fullmatch(target):
            continue
        owner = next((name for name, kernels in _JAXLIB_KERNELS.items() if kernels.fullmatch(target)), None)
        if owner != platform:
            reason = f"is a kernel for {owner}, not {platform}" if owner else "is not on the allow-list"
            raise Unsupported(f"custom call {target} {reason}", mlir.line_of(op.location))
        if owner == "cpu":
            xla.load_lapack()
