"""Under plain jit on four host devices, each does its share of what one device would do."""

import collections
import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layer_oracle import (
    RECIPES,
    amaxes_of,
    assert_all_close,
    assert_close,
    assert_same,
    expected,
    make_mesh,
    passes,
    pending_of,
    placed,
    scaled_linear,
)

import fp8rt
import fp8rt.jax
from fp8rt.jax import Norm, Scaler, Scalers, einsum, linear, matmul, mlp, quantize, ragged_dot
from fp8rt.jax._handlers import TARGETS
from oracle import relative_error, sample

pytestmark = pytest.mark.filterwarnings("error:fp8rt")

B, S, K, N = 4, 12, 72, 40
X = sample(B, S, K) * np.float32([1, 8, 0.1, 3])[:, None, None]
W, BIAS, GRAD_Y = sample(K, N, seed=1), 20 * sample(N), sample(B, S, N, seed=2)
BOTH, AUTO, EXPLICIT = ("data", "model"), AxisType.Auto, AxisType.Explicit
KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
# The specs of y, x and w.
LAYOUTS = {
    "data": (P(BOTH), P(BOTH), P()),
    "sequence": (P("data", "model"), P("data", "model"), P()),
    "fsdp": (P(BOTH), P(BOTH), P(BOTH)),
    "column": (P(None, None, BOTH), P(), P(None, BOTH)),
    "row": (P(), P(None, None, BOTH), P(BOTH)),
    "fsdp and column": (P("data", None, "model"), P("data"), P("data", "model")),
    "fsdp and row": (P("data"), P("data", None, "model"), P("model", "data")),
}


def compile_on(kind, function, arrays, specs):
    """The results, and the program's text. Each of `specs` serves a pytree of `arrays`."""
    mesh = make_mesh(kind, data=2, model=2)
    arrays = [placed(mesh, each, *spec) for each, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh) if kind is EXPLICIT else contextlib.nullcontext():
        compiled = jax.jit(function).lower(*arrays).compile()
    return compiled(*arrays), compiled.as_text()


def multiply_adds(text):
    """Those of one device, with a loop's body counted once."""
    total = 0
    for target, call in re.findall(r'"fp8rt_(matmul|linear_backward) (.*?)"', text):
        sizes = [
            [int(size) for size in re.findall(r" (?:rows|cols)=(\d+)", clause)]
            for clause in call.split(";")[2:]
        ]
        if target == "matmul":
            total += math.prod(sizes[0]) * sizes[1][1]
        else:
            total += sum(math.prod(sizes[0]) * saved[0] for saved in sizes[1:3] if saved)
    return total


def moved(text):
    """The sizes of all that is gathered or exchanged, rather than summed."""
    lines = re.findall(r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    return collections.Counter(math.prod(map(int, each.split(","))) for each in shapes)


def assert_near(found, wanted, limit=0.07):
    """Two roundings to FP8 with different scales differ by about 5%, or 9% with e5m2."""
    for at, pair in enumerate(zip(*map(jax.tree.leaves, (found, wanted)), strict=True)):
        assert pair[0].shape == pair[1].shape
        assert relative_error(*(np.asarray(each, np.float64) for each in pair)) < limit, at


def assert_on_every_device(scalers, wanted):
    for state, other in zip(*map(jax.tree.leaves, (scalers, wanted)), strict=True):
        assert_same(
            [np.asarray(it.data) for it in state.addressable_shards], [np.asarray(other)] * 4
        )


@functools.cache
def exact():
    return passes(lambda x, w, bias: x @ w + bias)(GRAD_Y, X, W, BIAS)


def every_recipe(grad_y, *inputs):
    return [passes(functools.partial(linear, recipe=it))(grad_y, *inputs) for it in RECIPES]


@pytest.mark.parametrize(
    ("layout", "kind"),
    [(it, AUTO) for it in LAYOUTS] + [(it, EXPLICIT) for it in LAYOUTS if it.startswith("fsdp ")],
)
def test_each_device_multiplies_a_quarter_and_gathers_no_activation(layout, kind):
    arrays, specs = (GRAD_Y, X, W, BIAS), (*LAYOUTS[layout], P(*LAYOUTS[layout][0][2:]))
    found, text = compile_on(kind, every_recipe, arrays, specs)
    assert_near(found, [exact()] * 3)
    assert multiply_adds(text) == len(RECIPES) * 3 * B * S * K * N // 4

    # Under FSDP the weight is gathered, as it is in bf16.
    assert set(moved(text)) <= ({K * N, K * N // 2, N} if "fsdp" in layout else set())
    for gradient, spec in zip(found[0][1:3], specs[1:3], strict=True):
        wanted = NamedSharding(gradient.sharding.mesh, spec)
        assert gradient.sharding.is_equivalent_to(wanted, gradient.ndim)


@pytest.mark.parametrize(
    ("layout", "kind"), [("fsdp and column", AUTO), ("fsdp and row", EXPLICIT)]
)
def test_mxfp8_layers_are_sharded_too(layout, kind):
    arrays, specs = (GRAD_Y, X, W, BIAS), (*LAYOUTS[layout], P(*LAYOUTS[layout][0][2:]))
    found, text = compile_on(kind, passes(functools.partial(linear, recipe="mx")), arrays, specs)
    assert_near(found, exact())
    assert multiply_adds(text) == 3 * B * S * K * N // 4


@jax.jit
def two_steps(grad_y, x, w, scalers):
    for size in (1, 0.5):
        *results, seen = passes(scaled_linear)(size * grad_y, size * x, w, scalers)
        scalers = fp8rt.jax.update(scalers, seen)
    return results, scalers


@pytest.mark.parametrize(
    ("layout", "kind"), [("fsdp and column", AUTO), ("fsdp and row", EXPLICIT)]
)
def test_delayed_scalers_are_one_devices_on_all(layout, kind):
    arrays = GRAD_Y, X, W, Scalers.delayed(2)
    (found, scalers), _ = compile_on(kind, two_steps, arrays, (*LAYOUTS[layout], P()))
    assert_all_close(found, expected(X / 2, W, GRAD_Y / 2, amaxes=amaxes_of(X, W, GRAD_Y)))
    assert_on_every_device(scalers, two_steps(*arrays)[1])


def test_shardings_that_the_trace_cannot_see():
    def stacked(x, weights):
        return jax.lax.scan(lambda x, w: (linear(x, w), None), x, weights)[0]

    mesh, weights = make_mesh(data=4), sample(2, K, K)
    rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

    def constrained(grad_y, x, weights):
        return passes(stacked)(grad_y, jax.lax.with_sharding_constraint(x, rows), weights)

    alone = jax.jit(passes(stacked)).lower(X, X, weights).compile()
    for step in (jax.jit(passes(stacked), in_shardings=(rows, rows, whole)), jax.jit(constrained)):
        compiled = step.lower(X, X, weights).compile()
        assert multiply_adds(compiled.as_text()) == 3 * B * S * K * K // 4
        assert not moved(compiled.as_text())
        assert_near(compiled(X, X, weights), alone(X, X, weights))
    # One device saves x in FP8 alone.
    assert f"f32[2,{B},{S},{K}]" not in alone.as_text()


@KINDS
def test_outside_jit(kind):
    mesh = make_mesh(kind, data=4)
    x, grad_y = placed(mesh, X, "data"), placed(mesh, GRAD_Y, "data")
    assert linear(x, W).sharding.is_equivalent_to(x.sharding, 3)
    with jax.set_mesh(mesh):
        assert_near(passes(linear)(grad_y, x, W, BIAS), exact())


def test_one_pass_on_a_device_and_the_other_on_a_mesh():
    _, pull_back = jax.vjp(jax.jit(lambda x: mlp(x, (W, W.T), activation="relu")), X)
    assert_near(pull_back(placed(make_mesh(data=4), X, "data")), pull_back(X))


def test_a_mesh_of_one_device(device):
    mesh = jax.make_mesh((1, 1), BOTH, (EXPLICIT,) * 2, devices=[device])
    specs = LAYOUTS["fsdp and column"]
    arrays = [placed(mesh, it, *spec) for it, spec in zip((GRAD_Y, X, W), specs, strict=True)]
    with jax.set_mesh(mesh):
        found = jax.jit(passes(linear))(*arrays)
        saved = jax.eval_shape(lambda *it: jax.vjp(linear, *it)[1], *arrays[1:])
        members = jax.jit(jax.vmap(linear, (0, None)))(arrays[1], placed(mesh, W, None, "model"))
    assert_all_close(found, expected(X, W, GRAD_Y, "row"))
    assert_close(members, found[0])
    assert [jax.typeof(it) for it in (members, *found)] == [*map(jax.typeof, [arrays[0], *arrays])]
    # As with no mesh, x is saved in FP8 alone.
    assert sum(it.size * it.dtype.itemsize for it in jax.tree.leaves(saved)) < X.nbytes


def test_an_export_is_right_and_says_that_it_is_not_partitioned():
    x = placed(make_mesh(data=4), X, "data")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    with pytest.warns(UserWarning, match="cannot export a partitioned call"):
        exported = jax.export.export(jax.jit(linear), platforms=["cpu"], disabled_checks=allowed)(
            x, W
        )
    assert_near(exported.call(x, W), X @ W)


def scan_of_remat(x, *shared):
    rows = jax.lax.map(lambda it: jax.checkpoint(scaled_linear)(it, *shared), x.swapaxes(0, 1))
    return rows.swapaxes(0, 1)


@KINDS
@pytest.mark.parametrize(
    ("layer", "rows"),
    [(jax.vmap(scaled_linear, (0, None, None)), S), (scan_of_remat, B // 2)],
    ids=["vmap", "scan of remat"],
)
def test_inside_transformations(layer, rows, kind):
    arrays, specs = (GRAD_Y, X, W, Scalers.delayed(2)), [*LAYOUTS["fsdp and column"], P()]
    if kind is EXPLICIT and rows == S:
        specs[2] = P(None, "model")  # JAX refuses a shared operand that the batch's axis splits.
    (*found, seen), text = compile_on(kind, passes(layer), arrays, specs)
    assert_near(found, (X @ W, *exact()[1:3]))
    assert pending_of(seen) == amaxes_of(X, W, GRAD_Y)
    assert multiply_adds(text) == 3 * rows * K * N // 2
    assert set(moved(text)) <= {K * N // 2}


@KINDS
def test_members_of_a_sharded_batch_keep_their_own_gradients_and_scalers(kind):
    stack = jax.vmap(lambda: Scalers.delayed(1), axis_size=B)()
    arrays, specs = (GRAD_Y, X, np.stack([W] * B), stack), [P(BOTH)] * 4
    for step in (jax.vmap(passes(scaled_linear)), passes(jax.vmap(scaled_linear))):
        (*found, seen), text = compile_on(kind, step, arrays, specs)
        assert_all_close(found, map(np.stack, zip(*map(expected, X, [W] * B, GRAD_Y), strict=True)))
        assert pending_of(seen) == [amaxes_of(*X), amaxes_of(W) * B, amaxes_of(*GRAD_Y)]
        assert not moved(text)


@KINDS
def test_inside_a_shard_map_of_some_axes(kind):
    mesh = make_mesh(kind, data=2, model=2)
    specs = {"in_specs": (P("data"), P(), P()), "out_specs": P("data"), "axis_names": {"data"}}
    layer = jax.shard_map(scaled_linear, mesh=mesh, **specs)
    arrays = GRAD_Y, X, W, Scalers.delayed(1)
    for layout in (
        (P("data", None, "model"), P("data"), P(None, "model"), P()),
        (P("data"), P("data", None, "model"), P("model"), P()),
    ):
        (*found, seen), text = compile_on(kind, passes(layer), arrays, layout)
        assert_near(found, (X @ W, *exact()[1:3]))
        assert pending_of(seen) == amaxes_of(X, W, GRAD_Y)
        assert multiply_adds(text) == 3 * B * S * K * N // 4


def test_a_policy_saves_sharded_products():
    def model(x, w):
        return jnp.tanh(linear(jnp.tanh(linear(x, w)), w.T))

    x = placed(make_mesh(data=4), X, "data")
    # On the CPU, XLA would undo the recomputing. Each backward call has two products.
    for policy, calls in ((None, 4 + 2), (fp8rt.jax.products_saveable, 2 + 2)):
        step = jax.jit(passes(jax.checkpoint(model, policy=policy)))
        assert step.lower(x, x, W).as_text().count("@CustomSPMDPartitioning") == calls


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AUTO, {"activation": "silu", "clamp": 1.5}),
        (EXPLICIT, {"activation": "gelu_tanh"}),
        (AUTO, {"activation": "relu_squared", "packed": True}),
    ],
)
def test_an_mlp_is_column_and_then_row_parallel(kind, options):
    def block(x, weights, biases, norm, scalers):
        return mlp(x, weights, biases, norm=norm, scalers=scalers, **options)

    firsts = (sample(K, 2 * N) / 9,) if "packed" in options else (W / 9, W[::-1] / 9)
    weights, norm = (*firsts, W.T), Norm(sample(K), sample(K, seed=1))
    biases = tuple(sample(w.shape[1]) for w in weights)
    scalers = [Scalers(*map(Scaler.static, ["e4m3fn", "e4m3fn", "e5m2"], [4, 0.25, 64]))] * 2
    arrays, mesh = (X, X, weights, biases, norm, scalers), make_mesh(kind, data=2, model=2)
    sharded = (*(placed(mesh, it, None, "model") for it in firsts), placed(mesh, W.T, "model"))
    inputs = *[placed(mesh, X, "data")] * 2, sharded, *arrays[3:]
    with jax.set_mesh(mesh):
        compiled = jax.jit(passes(block)).lower(*inputs).compile()
    # With static scales, only the order of sums differs.
    assert_near(compiled(*inputs)[:5], jax.jit(passes(block))(*arrays)[:5], 0.01)
    assert multiply_adds(compiled.as_text()) == 9 * B * S * K * N // 4
    assert "packed" in options or set(moved(compiled.as_text())) <= {N}


@pytest.mark.parametrize("options", [{}, {"kind": "layer", "zero_centered": True}])
def test_a_norm_whose_rows_span_devices(options):
    def layer(x, w, norm):
        scalers = Scalers(*map(Scaler.static, ["e4m3fn"] * 3, [0.25] * 3))
        return linear(x, w, norm=norm, scalers=scalers)

    arrays = GRAD_Y, X + 1, W, Norm(sample(K), sample(K, seed=1), **options)
    found, text = compile_on(AUTO, passes(layer), arrays, (*LAYOUTS["row"], P(BOTH)))
    assert_near(found, jax.jit(passes(layer))(*arrays), 0.01)
    assert multiply_adds(text) == 3 * B * S * K * N // 4
    assert not moved(text)


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AUTO, (P(BOTH), P(BOTH), P())),
        (AUTO, (P("data", "model"), P("data"), P(None, None, "model"))),
        (AUTO, (P(), P(None, "data"), P("model", "data"))),
        (EXPLICIT, (P("data"), P("data"), P("model"))),
    ],
    ids=["rows", "rows and columns", "experts and sums", "rows and experts"],
)
def test_ragged_dot(kind, specs):
    def step(grad_y, x, w, sizes):
        return passes(lambda x, w: ragged_dot(x, w, sizes))(grad_y, x, w)

    x, grad_y, stack = X.reshape(-1, K).copy(), GRAD_Y.reshape(-1, N), sample(4, K, N)
    sizes = np.int32([5, -3, 26, 14])
    wanted = passes(lambda *it: jax.lax.ragged_dot(*it, sizes.clip(0)))(grad_y, x, stack)
    x[45:] = np.nan
    found, text = compile_on(kind, step, (grad_y, x, stack, sizes), (*specs, P()))
    assert_near(found, wanted)
    assert not moved(text)


@KINDS
def test_attentions_einsums_split_by_batch_and_head(kind):
    def attend(einsum, x, query, output):
        q = einsum("bsk,khd->bshd", x, query)
        mixed = einsum("bhst,bthd->bshd", einsum("bshd,bthd->bhst", q, q), q)
        sharding = P("data") if kind is EXPLICIT and jax.typeof(x).sharding.spec[0] else None
        return einsum("bshd,hdk->bsk", mixed, output, out_sharding=sharding)

    arrays = X, X, sample(K, 2, 16), sample(2, 16, K)
    specs = P("data"), P("data"), P(None, "model"), P("model")
    found, text = compile_on(kind, passes(functools.partial(attend, einsum)), arrays, specs)
    assert_near(found, passes(functools.partial(attend, jnp.einsum))(*arrays), 0.12)
    assert not moved(text)


BLOCKS = ["tensor", "row", "column", (1, 128), (128, 1), (128, 128), (1, 32), (32, 1)]


@pytest.mark.parametrize(
    ("kind", "spec"), [(AUTO, P("data", None, "model")), (EXPLICIT, P("model", None, "data"))]
)
def test_quantizing_gives_one_devices_bits(kind, spec):
    def run(x, scaler):
        found, after = scaler.quantize(x)
        arrays = [found, *(quantize(x, block=block) for block in BLOCKS)]
        return after, [(it.codes.view(np.uint8), it.scales, it.dequantize()) for it in arrays]

    x = sample(2, 128, 256) * np.float32([1, 50])[:, None, None]
    x[0, 3, 5], x[1, :32, :32] = np.inf, 0
    arrays = x, Scaler.delayed(history=1)
    found, text = compile_on(kind, run, arrays, (spec, P()))
    assert_same(*jax.device_get((found, jax.jit(run)(*arrays))))
    assert not moved(text)


@pytest.mark.parametrize(
    ("layout", "kind"), [("fsdp and column", AUTO), ("fsdp and row", EXPLICIT)]
)
def test_matmul_and_frozen_weights(layout, kind):
    def run(grad_y, x, w, bias):
        found = []
        for of_x, of_w in (("row", "column"), ((1, 128), (128, 128)), ((1, 32), (32, 1))):
            frozen = quantize(w, block=of_w)
            found += matmul(quantize(x, block=of_x), frozen, bias), matmul(x, frozen, bias)
            found += passes(lambda x, bias, w=frozen: linear(x, w, bias))(grad_y, x, bias)
        return found

    x, grad_y = (sample(2, 3, 256, seed=seed).astype(jnp.bfloat16) for seed in range(2))
    arrays = grad_y, x, sample(256, 256), 20 * sample(256)
    found, text = compile_on(kind, run, arrays, (*LAYOUTS[layout], P()))
    assert_near(found, jax.jit(run)(*arrays), 0.01)
    assert multiply_adds(text) == 12 * 6 * 256 * 256 // 4


def test_blocks_that_straddle_shards_are_right_and_not_silent():
    def run(x, w):
        return matmul(quantize(x, block=(1, 128)), quantize(w, block=(128, 128)))

    arrays = sample(4, 500), sample(500, 8)
    with pytest.warns(UserWarning, match="500 into equal shards of whole 128-blocks"):
        found, _ = compile_on(AUTO, run, arrays, (P(None, BOTH), P(BOTH)))
    assert_same(np.asarray(found), np.asarray(run(*arrays)))


def test_part_of_an_axis_on_devices_in_another_order():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[2, 0, 3, 1]], ("data",))

    def layer(x, w):
        return linear(x.reshape(2, 2 * S, K), w).reshape(B * S, N)

    arrays = [placed(mesh, it.reshape(B * S, -1), "data") for it in (GRAD_Y, X)]
    compiled = jax.jit(passes(layer)).lower(*arrays, W).compile()
    assert_near(compiled(*arrays, W)[2], exact()[2])
    assert multiply_adds(compiled.as_text()) == 3 * B * S * K * N // 4
    assert not moved(compiled.as_text())


@pytest.mark.parametrize("spec", [P(reduced={"data"}), P(unreduced={"data"})])
def test_unreduced_sums_are_refused(spec):
    mesh = make_mesh(EXPLICIT, data=4)
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, spec))
    with jax.set_mesh(mesh), pytest.raises(fp8rt.Error, match="unreduced sum"):
        jax.jit(linear).trace(x, W)
