"""What differs from one jaxlib to the next."""

import jax
import jaxlib

JAX_VERSION: str = jax.__version__
JAXLIB_VERSION: str = jaxlib.__version__
_RELEASE = tuple(map(int, JAXLIB_VERSION.split(".")[:2]))

TRANSFORM_STAGE = 0 if _RELEASE >= (0, 11) else 1
"""Where a transform may swap one module for another: before scheduling, or only after it."""
LATE_BARRIERS = _RELEASE >= (0, 12)
"""Whether the CPU keeps optimization barriers until it has fused."""
