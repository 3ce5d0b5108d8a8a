"""A linear layer as docs/numerics.md defines it, and comparisons with it."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import fp8rt.jax
import oracle
from fp8rt.jax._custom_call import default_context

RECIPES = ["tensor", "row", "block"]
DENSE_RECIPES = [*RECIPES, "mx"]
# The blocks of x and the gradient, then those of the weight.
_BLOCKS = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ((1, 128), (128, 128))}
_BLOCKS["mx"] = (1, 32), (1, 32)


def expected(x, w, grad_y, recipe="tensor", bias=0, amaxes=(None, None, None), formats=None):
    """y, grad_x and grad_w in float64. Each of `amaxes` stands in for an operand's own."""
    native = default_context().native_formats
    e4m3, e5m2 = formats or (native.e4m3, native.e5m2)
    block, weight_block = _BLOCKS[recipe]
    gradient_format = e5m2 if recipe == "tensor" else e4m3

    def rounded(matrix, format, block, amax):
        return oracle.decode(*oracle.quantize(matrix, format, block, given=amax), format, block)

    def both_ways(array, *how):
        matrix = oracle.folded(np.asarray(array))
        return rounded(matrix, *how), rounded(np.ascontiguousarray(matrix.T), *how)

    x_rows, x_columns = both_ways(x, e4m3, block, amaxes[0])
    w_rows, w_columns = both_ways(w, e4m3, weight_block, amaxes[1])
    g_rows, g_columns = both_ways(grad_y, gradient_format, block, amaxes[2])
    y = (x_rows @ w_columns.T).reshape(grad_y.shape) + np.asarray(bias, np.float64)
    return y, (g_rows @ w_rows.T).reshape(x.shape), x_columns @ g_columns.T


def assert_close(found, exact, name=""):
    """Within the limit of docs/numerics.md for its device, and the rounding to its dtype."""
    limit = 1e-5 if next(iter(found.devices())).platform == "cpu" else 1e-3
    limit += float(jax.numpy.finfo(found.dtype).eps) / 2
    error = oracle.relative_error(np.asarray(found), np.asarray(exact, np.float64))
    assert error < limit, f"{name} {found.dtype}{found.shape} errs by {error:.3g}"


def assert_all_close(found, exact):
    for name, *pair in zip(["y", "grad_x", "grad_w"], found, exact, strict=True):
        assert_close(*pair, name)


def assert_same(found, other):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, other)


def passes(layer):
    """A function of (grad_y, *inputs) that gives y, then each input's gradient."""

    def run(grad_y, *inputs):
        y, pull_back = jax.vjp(fp8rt.jax.track(layer), *inputs)
        return y, *pull_back(grad_y)

    return run


tensor_linear = functools.partial(fp8rt.jax.linear, recipe="tensor")


def scaled_linear(x, w, scalers):
    return fp8rt.jax.linear(x, w, scalers=scalers)


def make_mesh(axis_type=AxisType.Auto, **sizes):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def placed(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


def amaxes_of(*arrays):
    return [oracle.amax(np.asarray(each)).item() for each in arrays]


def pending_of(scalers):
    return [each.pending.tolist() for each in scalers]
