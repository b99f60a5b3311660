"""The built-in backends, as rows of one table, and what each asks of its host."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep_engine import host
from lockstep_schemas.backend import REFERENCES
from lockstep_schemas.refusals import Conflict, Invalid

Environment = Mapping[str, str]


def _visible(variable: str, devices: Sequence[int], inherited: Environment) -> dict[str, str]:
    """Narrows a list of visible devices. A scheduler may have set one already, and indices count within it."""
    if variable not in inherited:
        return {variable: ",".join(map(str, devices))}
    granted = [each.strip() for each in inherited[variable].split(",") if each.strip()]
    if max(devices) >= len(granted):
        raise Conflict(f"there is no device {max(devices)}: {variable} lists {len(granted)}")
    return {variable: ",".join(granted[device] for device in devices)}


def _gpus(variable: str) -> Callable[[Sequence[int], Environment], dict[str, str]]:
    # Preallocation takes three quarters of the GPU, which leaves no room for a second runner.
    return lambda devices, inherited: {
        **_visible(variable, devices, inherited),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def _tpu_chips(devices: Sequence[int], inherited: Environment) -> dict[str, str]:
    bounds = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}.get(len(devices))
    if bounds is None:
        raise Invalid(f"a TPU worker takes 1, 2, 4 or 8 chips, not {len(devices)}")
    return {
        **_visible("TPU_VISIBLE_CHIPS", devices, inherited),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_PROCESS_BOUNDS": "1,1,1",
    }


@dataclass(frozen=True)
class BuiltIn:
    name: str
    platform: str
    hardware: str = "a processor"
    present: Callable[[], bool] = lambda: True
    """Looks for the hardware without loading its library: libtpu, for one, reaches out to the network."""
    plugin: str | None = None
    """Where the PJRT plugin is installed, as a pattern under `sys.path`."""
    xla_flags: str = ""
    pin: Callable[[Sequence[int], Environment], dict[str, str]] | None = None
    """The variables that hide all devices but the given ones."""
    exclusive: bool = False
    """A device admits one process."""

    def plugin_file(self) -> Path | None:
        return host.installed_file(self.plugin) if self.plugin else None

    def obstacle(self) -> str | None:
        """Why this host cannot serve the backend, as far as can be told without starting it."""
        if not self.present():
            return f"{self.name} needs {self.hardware}, and this host has none"
        if self.plugin and not self.plugin_file():
            return f"{self.name} needs its PJRT plugin: install Lockstep with the extra [{self.platform}]"
        return None

    def environment(self, devices: Sequence[int], inherited: Environment) -> dict[str, str]:
        """What a runner's environment must say before jax is imported."""
        return {
            # With one platform named, jax fails where it would fall back to the CPU, and loads no libtpu.
            "JAX_PLATFORMS": self.platform,
            # Otherwise 64-bit arguments are narrowed in silence.
            "JAX_ENABLE_X64": "1",
            "XLA_FLAGS": f"{inherited.get('XLA_FLAGS', '')} {self.xla_flags}".strip(),
            **(self.pin(devices, inherited) if self.pin else {}),
        }


BUILT_INS = {
    backend.name: backend
    for backend in (
        BuiltIn("cpu", "cpu"),
        *(BuiltIn(name, "cpu") for name in REFERENCES),
        # A compile accepts xla_cpu_max_isa as an option, but only XLA_FLAGS gives it any effect.
        BuiltIn(
            "cpu-avx2",
            "cpu",
            hardware="an x86 processor with AVX2",
            present=lambda: host.processor_has("avx2"),
            xla_flags="--xla_cpu_max_isa=AVX2",
        ),
        BuiltIn(
            "cpu-sse4",
            "cpu",
            hardware="an x86 processor with SSE4.2",
            present=lambda: host.processor_has("sse4_2"),
            xla_flags="--xla_cpu_max_isa=SSE4_2",
        ),
        BuiltIn(
            "cuda",
            "cuda",
            hardware="an NVIDIA GPU",
            present=host.has_nvidia_gpu,
            plugin="jax_plugins/xla_cuda*/xla_cuda_plugin.so",
            pin=_gpus("CUDA_VISIBLE_DEVICES"),
        ),
        BuiltIn(
            "rocm",
            "rocm",
            hardware="an AMD GPU",
            present=host.has_amd_gpu,
            plugin="jax_plugins/xla_rocm*/xla_rocm_plugin.so",
            pin=_gpus("ROCR_VISIBLE_DEVICES"),
        ),
        BuiltIn(
            "tpu",
            "tpu",
            hardware="a TPU",
            present=host.has_tpu,
            plugin="libtpu/libtpu.so",
            pin=_tpu_chips,
            exclusive=True,
        ),
    )
}


def built_in(name: str) -> BuiltIn:
    if name.lower() not in BUILT_INS:
        raise Invalid(f"there is no built-in backend {name!r}; there are {', '.join(BUILT_INS)}")
    return BUILT_INS[name.lower()]


def check_pool_name(backend: BuiltIn, name: str) -> None:
    """Refuses a name under which `backend`'s results would pass for another's."""
    claimed = {other.platform for other in BUILT_INS.values() if re.match(rf"{other.platform}(?![a-z])", name)}
    if (name in BUILT_INS and name != backend.name) or claimed - {backend.platform} or name == "gpu":
        raise Invalid(f"a {backend.name} worker cannot go by {name!r}, which means another backend")


def servable() -> list[str]:
    """The built-in backends whose hardware and plugin this host has."""
    return [name for name, backend in BUILT_INS.items() if backend.obstacle() is None]
