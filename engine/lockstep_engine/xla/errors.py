"""XLA's errors as refusals, in its own words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from lockstep_engine.refusal import Lacking, Refusal

_LACKS = re.compile(
    r"^UNIMPLEMENTED|No such compile option|No FFI handler|No registered implementation|failed to legalize"
    r"|can't be translated to XLA HLO|Custom emitter for|(?i:unsupported|not supported|not implemented|unimplemented)"
)
_FROM_MLIR = re.compile(r"\w+: -:(\d+):\d+: error: (.*)")


@contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        message = str(error).partition("Suspected Python Code Location")[0].strip()  # That would be ours.
        kind = Lacking if _LACKS.search(message) else Refusal
        if placed := _FROM_MLIR.match(message):
            raise kind(placed[2], int(placed[1])) from None
        raise kind(message) from None
