"""docs/numerics.md, one block at a time, in NumPy and ml_dtypes."""

import math

import ml_dtypes
import numpy as np

FORMATS = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]
BLOCKS = ["tensor", "row", "column", (1, 128), (128, 1), (128, 128)]


def fp8_dtype(format):
    return getattr(ml_dtypes, f"float8_{format}")


def largest(format):
    return np.float32(ml_dtypes.finfo(fp8_dtype(format)).max)


def folded(x):
    return x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1] if x.ndim else 1)


def cuts(shape, block):
    """The slices that blocks make of the rows, and of the columns."""
    sizes = {"tensor": (None, None), "row": (1, None), "column": (None, 1)}.get(block, block)
    return [
        [slice(None)] if size is None else [slice(at, at + size) for at in range(0, length, size)]
        for size, length in zip(sizes, shape, strict=True)
    ]


def amax(x, block="tensor"):
    x = np.abs(folded(x).astype(np.float32))
    down, across = cuts(x.shape, block)
    result = np.zeros((len(down), len(across)), np.float32)
    for i, j in np.ndindex(result.shape):
        part = x[down[i], across[j]]
        result[i, j] = part[np.isfinite(part)].max(initial=0)
    return result


def per_element(per_block, shape, block):
    result = np.zeros(shape, per_block.dtype)
    down, across = cuts(shape, block)
    for i, j in np.ndindex(per_block.shape):
        result[down[i], across[j]] = per_block[i, j]
    return result


def encode(x, multipliers, format, block="tensor"):
    values = folded(x).astype(np.float32)
    top = largest(format)
    with np.errstate(all="ignore"):
        scaled = np.clip(values * per_element(multipliers, values.shape, block), -top, top)
        codes = scaled.astype(fp8_dtype(format)).view(np.uint8)
    codes[~np.isfinite(values)] = 0x80 if format.endswith("fnuz") else 0x7F
    return codes.reshape(x.shape)


def quantize(x, format="e4m3fn", block="tensor", margin=0, power_of_two=False, given=None):
    """The codes and the scales."""
    peaks = amax(x, block) if given is None else np.array(given, np.float32, ndmin=2)
    if block in ((1, 32), (32, 1)):
        exponents = np.ceil(np.log2(np.maximum(peaks / largest(format), 2.0**-127), dtype=float))
        scales = np.exp2(exponents).astype(np.float32)
        return encode(x, np.where(exponents > -127, 1 / scales, 1), format, block), scales
    multipliers = np.ones_like(peaks)
    target = largest(format) / np.float32(2**margin)
    with np.errstate(over="ignore"):
        multipliers[peaks > 0] = np.clip(target / peaks[peaks > 0], 2.0**-126, 2.0**126)
    if power_of_two:
        multipliers = np.ldexp(np.float32(0.5), np.frexp(multipliers)[1])
    return encode(x, multipliers, format, block), np.float32(1) / multipliers


def decode(codes, scales, format, block):
    """The exact values, in float64."""
    values = folded(codes).view(fp8_dtype(format)).astype(np.float64)
    return (values * per_element(scales, values.shape, block)).reshape(codes.shape)


def exact(q):
    return decode(q.codes(), q.scales(), q.format, q.block)


def assert_holds(q, expected):
    codes, scales = expected
    assert q.shape == codes.shape
    np.testing.assert_array_equal(q.codes(), codes, strict=True)
    np.testing.assert_array_equal(q.scales(), scales, strict=True)


def relative_error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)


def sample(*shape, dtype=np.float32, seed=0):
    """Normal values whose rows and columns differ in size, so that a wrong scale shows."""
    random = np.random.default_rng([seed, *shape])
    rows = 2 ** random.uniform(-3, 3, (*shape[:-1], 1)[: len(shape)])
    columns = 2 ** random.uniform(-2, 2, shape[-1:])
    return np.asarray(random.standard_normal(shape) * rows * columns).astype(dtype)


def norm(x, weight=1, bias=0, kind="rms", epsilon=1e-5):
    x = x.astype(np.float64)
    x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight + bias


ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
}


def activation(kind, x, up=None, clamp=np.inf):
    y = ACTIVATIONS[kind](np.minimum(x.astype(np.float64), clamp))
    return y if up is None else y * np.clip(up.astype(np.float64), -clamp, clamp)


def gradient(function, at, grad_y, step=1e-7):
    """Of `sum(function(at) * grad_y)`, by finite differences, where rows do not affect others."""
    at, columns = at.astype(np.float64), []
    for move in step * np.eye(at.shape[-1]):
        change = (function(at + move) - function(at - move)) * grad_y / (2 * step)
        columns.append(change.sum(-1) if at.ndim > 1 else change.sum())
    return np.stack(columns, -1)
