"""A Llama-style transformer in Flax NNX. FP8 comes from swapping its blocks' linear layers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import fp8rt.jax.nnx

LAYERS: dict[str, Callable[..., nnx.Linear]] = {
    "bf16": nnx.Linear,
    "tensor": functools.partial(fp8rt.jax.nnx.Linear, recipe="tensor"),
    "delayed": functools.partial(fp8rt.jax.nnx.Linear, scalers_init=fp8rt.jax.Scalers.delayed),
    "row": functools.partial(fp8rt.jax.nnx.Linear, recipe="row"),
    "block": functools.partial(fp8rt.jax.nnx.Linear, recipe="block"),
}


class Config(NamedTuple):
    width: int = 64
    hidden: int = 192
    heads: int = 2
    kv_heads: int = 2
    depth: int = 2
    vocabulary: int = 128
    param_dtype: str = "float32"
    attention: str = "xla"


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of [batch, length, heads, size]."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)
    return rotated.astype(x.dtype)


def by_batch(x: jax.Array) -> jax.Array:
    """On a mesh, makes XLA gather FSDP's weights rather than move the activations."""
    if "data" not in jax.sharding.get_abstract_mesh().auto_axes:
        return x
    return jax.lax.with_sharding_constraint(x, jax.P("data"))


class Block(nnx.Module):
    def __init__(self, config: Config, layer: str, rngs: nnx.Rngs) -> None:
        options = {"dtype": jnp.bfloat16, "param_dtype": config.param_dtype, "rngs": rngs}
        linear = functools.partial(LAYERS[layer], use_bias=False, **options)
        width, shared = config.width, config.width // config.heads * config.kv_heads
        self.config = config
        self.attention_norm = nnx.RMSNorm(width, **options)
        self.query = linear(width, width)
        self.key = linear(width, shared)
        self.value = linear(width, shared)
        self.output = linear(width, width)
        self.mlp_norm = nnx.RMSNorm(width, **options)
        self.gate = linear(width, config.hidden)
        self.up = linear(width, config.hidden)
        self.down = linear(config.hidden, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.attention_norm(x := by_batch(x))
        by_head = (*x.shape[:2], -1, self.config.width // self.config.heads)
        q, k, v = (each(normed).reshape(by_head) for each in (self.query, self.key, self.value))
        mixed = jax.nn.dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, implementation=self.config.attention
        )
        x = by_batch(x + self.output(mixed.reshape(x.shape)))
        normed = self.mlp_norm(x)
        return by_batch(x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed)))


class Transformer(nnx.Module):
    def __init__(self, config: Config, layer: str, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocabulary, config.width, dtype=jnp.bfloat16, rngs=rngs)
        # One module holds every block's weights and scalers, stacked.
        keys = jax.random.split(rngs.params(), config.depth)
        self.blocks = nnx.vmap(lambda key: Block(config, layer, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        # As is usual, the logits stay out of FP8.
        self.head = nnx.Linear(config.width, config.vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        graph, stack = nnx.split(self.blocks)
        x, _ = jax.lax.scan(
            lambda x, state: (nnx.merge(graph, state)(x), None), self.embed(tokens), stack
        )
        return self.head(self.norm(x))
