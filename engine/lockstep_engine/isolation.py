"""An empty network namespace, for libtpu: without a TPU it asks the cloud's metadata address, and reports crashes.

`python -m lockstep_engine.isolation [COMMAND...]` enters one and runs the command there. It imports little, since
only a process with a single thread may enter a user namespace.
"""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

PREFIX = [sys.executable, "-P", "-m", __spec__.name]
_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000


def has_no_network() -> bool:
    """Whether this process has no route to anywhere, loopback included."""
    return "/" not in Path("/proc/self/net/fib_trie").read_text() and not any(
        path.read_text() for path in Path("/proc/self/net").glob("if_inet6")
    )


@functools.cache
def obstacle() -> str | None:
    """Why this host cannot give a process such a namespace."""
    tried = subprocess.run(PREFIX, capture_output=True, text=True)
    return tried.stderr.strip() or "it failed" if tried.returncode else None


def _enter() -> None:
    # An ordinary user may make a network namespace only inside a user namespace.
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(_NEW_NETWORK) and unshare(_NEW_NETWORK | _NEW_USER):
        sys.exit(f"unshare: {os.strerror(ctypes.get_errno())}")
    if not has_no_network():
        sys.exit("a new network namespace has addresses")


if __name__ == "__main__":
    _enter()
    if command := sys.argv[1:]:
        os.execv(command[0], command)
