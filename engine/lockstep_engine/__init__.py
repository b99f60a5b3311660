"""All that knows XLA. `judge` tells the job from end to end, and `runner` is the process that does it.

A supervisor imports only `backends` and `protocol`, which load no jax.
"""
