"""What this machine has, as Linux tells it. Nothing here loads a driver's library."""

import os
import platform
import re
import shutil
import sys
from pathlib import Path

_GOOGLE_VENDOR = "0x1ae0"
_TPU_DEVICES = (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)
"""The PCI ids that jax knows, v2 to 8. The vendor is not enough: Google's virtual network cards share it."""
_KERNEL_DRIVERS = {"cuda": "/sys/module/nvidia/version", "rocm": "/sys/module/amdgpu/version"}


def _cpuinfo(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def processor_has(feature: str) -> bool:
    return feature in _cpuinfo("flags").split()


def processor() -> str:
    """The model and its widest vectors: a cloud's model name alone can cover several generations."""
    widest = next(filter(processor_has, ("avx512f", "avx2", "avx", "sse4_2")), None)
    return " ".join(filter(None, (_cpuinfo("model name") or platform.machine(), widest and f"({widest})")))


def has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def has_amd_gpu() -> bool:
    return Path("/dev/kfd").exists()


def has_tpu(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    return any(
        (device / "vendor").read_text().strip() == _GOOGLE_VENDOR
        and int((device / "device").read_text(), 16) in _TPU_DEVICES
        for device in devices.glob("*")
    )


def has_rocm() -> bool:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib").is_dir()


def has_ptxas() -> bool:
    """NVIDIA's assembler, which XLA runs on the PTX that it generates."""
    return bool(installed_file("nvidia/cu*/bin/ptxas") or shutil.which("ptxas"))


def kernel_driver(platform_name: str) -> str | None:
    file = _KERNEL_DRIVERS.get(platform_name)
    return Path(file).read_text().strip() if file and Path(file).exists() else None


def installed_file(pattern: str) -> Path | None:
    """The file that matches, of several the last by name: jax prefers CUDA 13 to 12."""
    return next((max(found) for folder in sys.path if (found := list(Path(folder).glob(pattern)))), None)
