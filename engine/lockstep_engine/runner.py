"""The runner process: opens one backend's device, then judges the jobs that its supervisor sends.

`python -m lockstep_engine.runner CHOICES_JSON SOCKET_FD`, with a pipe from the supervisor as standard input.
"""

import fcntl
import hashlib
import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import lockstep_engine
import lockstep_schemas
from lockstep_engine import host, isolation, xla
from lockstep_engine.backends import Setup, set_up
from lockstep_engine.judge import judge
from lockstep_engine.protocol import Job, Reply, receive, send
from lockstep_schemas.backend import Fingerprint

_FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")


def serve(backend: Setup, channel: socket.socket) -> None:
    try:
        device = xla.open_device(backend)
    except Exception as error:  # Plugins fail in their own ways, and each means the same to a supervisor.
        send(channel, Reply(unable=str(error) or f"jax found no {backend.platform} device"))
        return
    if backend.platform not in ("", device.platform):
        send(channel, Reply(unable=f"its plugin is of platform {device.platform}, not {backend.platform}"))
        return
    send(channel, Reply(ready=fingerprint(backend, device)))
    while True:
        message, blobs = receive(channel)
        job = Job.model_validate_json(message)
        send(channel, *judge(job, blobs, device, lambda progress: send(channel, progress)))


def fingerprint(backend: Setup, device: xla.Device) -> Fingerprint:
    plugin_digest = None
    if plugin := backend.plugin_file():
        with plugin.open("rb") as file:
            plugin_digest = hashlib.file_digest(file, "sha256").hexdigest()
    flags = {name: value for name in _FLAG_VARIABLES if (value := os.environ.get(name))}
    flags |= {name: str(value) for name, value in backend.library_options}
    kind = host.processor() if device.platform == "cpu" else device.kind
    drivers = (
        device.runtime,
        device.executes and host.kernel_driver(device.platform),
        device.plugin and f"PJRT C API {device.plugin.version}",
        backend.library is None and backend.packages(),
    )
    return Fingerprint(
        platform=device.platform,
        device=kind if device.executes else f"{kind} (compile only)",
        jax=xla.JAX_VERSION,
        jaxlib=xla.JAXLIB_VERSION,
        driver=", ".join(str(each) for each in drivers if each),
        flags=" ".join(value if name == "XLA_FLAGS" else f"{name}={value}" for name, value in flags.items()),
        plugin_digest=plugin_digest,
        engine=_own_digest(),
        confinement=isolation.confinement(),
    )


def _own_digest() -> str:
    """A result is reused only under the same rules, and a version's number does not change with every edit."""
    folders = (Path(each.__path__[0]) for each in (lockstep_engine, lockstep_schemas))
    return hashlib.sha256(
        b"".join(file.read_bytes() for each in folders for file in sorted(each.rglob("*.py")))
    ).hexdigest()[:12]


def _be_expendable() -> None:
    # When the supervisor's end of the pipe closes, however it died, the kernel kills this process, even in
    # an endless loop that holds the GIL.
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # If the host runs out of memory, this process goes first, not its worker.
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    _be_expendable()
    with suppress(EOFError, BrokenPipeError):
        serve(set_up(**json.loads(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
