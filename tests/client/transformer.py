"""A small transformer's training step. Run as a script, it takes the step once, for XLA to dump."""

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, TOKENS, WIDTH, VOCABULARY = 2, 6, 8, 11


def arguments():
    random = np.random.RandomState(0)

    def normal(*shape):
        return (random.standard_normal(shape) * 0.3).astype(np.float32)

    layers = {name: normal(LAYERS, WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")}
    layers |= {name: normal(LAYERS, WIDTH) for name in ("bq", "bk", "bv")}
    tokens = random.randint(VOCABULARY, size=TOKENS).astype(np.int32)
    return {"embedding": normal(VOCABULARY, WIDTH), "layers": layers}, tokens, jax.random.key(3), np.float32(0)


def loss(params, tokens, key):
    def layer(x, given):
        p, key = given
        q, k, v = (x @ p[f"w{each}"] + p[f"b{each}"] for each in "qkv")
        attended = jax.nn.softmax(q @ k.T / WIDTH**0.5) @ v @ p["wo"]
        return x + jnp.where(jax.random.bernoulli(key, np.float32(0.9), x.shape), attended, 0), None

    x, _ = jax.lax.scan(layer, params["embedding"][tokens], (params["layers"], jax.random.split(key, LAYERS)))
    whitened = jnp.linalg.solve(x.T @ x / TOKENS + jnp.eye(WIDTH, dtype=x.dtype), x.T).T
    return -jax.nn.log_softmax(whitened @ params["embedding"].T)[jnp.arange(TOKENS), tokens].mean()


def step(params, tokens, key, unused):
    value, gradients = jax.value_and_grad(loss)(params, tokens, key)
    return {"loss": value, "gradients": gradients}


if __name__ == "__main__":
    jax.block_until_ready(jax.jit(step)(*arguments()))
