"""Norms, activations and casts, and the layers that take their FP8 outputs."""

import functools
import re

import numpy as np
import pytest

import fp8rt
import oracle
from fp8rt import Activation, Linear, Norm, Output, Scaler, placeholder
from frameworks import MUTABLE, only
from oracle import assert_holds, folded, gradient, relative_error, sample

X, OTHER, GRAD_Y = (sample(2, 5, 134, seed=seed) for seed in range(3))
WEIGHT, BIAS = sample(134), sample(134, seed=1)


def assert_near(kind, found, expected):
    assert relative_error(kind.get(found), expected) < 1e-5


@pytest.mark.parametrize("name", ["rms", "layer"])
def test_a_norm_and_its_gradients(kind, name):
    norm = Norm(name, epsilon=0.25, zero_centered=True)
    formula = functools.partial(oracle.norm, kind=name, epsilon=0.25)
    x, other, grad_y, weight, bias = map(kind.put, (X, OTHER, GRAD_Y, WEIGHT, BIAS))
    assert_near(kind, Norm(name, epsilon=0.25).forward(x), formula(X))
    y, total = norm.forward(x, weight, bias, residual=other)
    np.testing.assert_array_equal(kind.get(total), X + OTHER, strict=True)
    assert_near(kind, y, formula(X + OTHER, 1.0 + WEIGHT, BIAS))

    found = norm.backward(grad_y, x, weight, bias, grad_sum=other)
    assert_near(kind, found.x, gradient(lambda it: formula(it, 1.0 + WEIGHT), X, GRAD_Y) + OTHER)
    assert_near(kind, found.weight, gradient(lambda it: formula(X, 1 + it), WEIGHT, GRAD_Y))
    assert_near(kind, found.bias, folded(GRAD_Y).sum(0, np.float64))
    assert Norm(name).backward(grad_y, x)[1:] == (None, None)
    assert norm.backward(grad_y, x, weight, wanted="x")[1:] == (None, None)


@only(*MUTABLE)
def test_a_norms_sums_accumulate_in_their_own_dtype(kind):
    x, grad_y, weight = (kind.put(it.astype("bfloat16")) for it in (X, GRAD_Y, WEIGHT))
    assert kind.get(Norm().backward(grad_y, x, weight).weight).dtype == "bfloat16"
    once = Norm().backward(grad_y, x, weight, grad_weight_dtype="float32").weight
    twice = 2.0 * kind.get(once)
    assert Norm().backward(grad_y, x, weight, grad_weight=once, accumulate=True).weight is once
    assert_near(kind, once, twice)


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
def test_an_activation_and_its_gradients(kind, name):
    gate, up, grad = X[..., :9], OTHER[..., :9], GRAD_Y[..., :9]
    x, other, grad_y = map(kind.put, (gate, up, grad))
    plain = functools.partial(oracle.activation, name)
    assert_near(kind, Activation(name).forward(x), plain(gate))
    found = Activation(name).backward(grad_y, x)
    assert_near(kind, found.x, gradient(plain, gate, grad))
    assert found[1:] == (None, None)

    gated = functools.partial(plain, clamp=1.5)
    of_gate = gradient(lambda it: gated(it, up), gate, grad)
    of_up = gradient(lambda it: gated(gate, it), up, grad)
    found = Activation(name, clamp=1.5).backward(grad_y, x, other, y=Output(values=True))
    assert_near(kind, found.x, of_gate)
    assert_near(kind, found.up, of_up)
    assert_near(kind, found.y.values, gated(gate, up))
    packed = Activation(name, clamp=1.5, packed=True)
    both = kind.put(np.concatenate([gate, up], -1))
    assert_near(kind, packed.forward(both), gated(gate, up))
    assert_near(kind, packed.backward(grad_y, both).x, np.concatenate([of_gate, of_up], -1))


def test_a_fused_output_keeps_the_clamp(kind):
    gate, up = (kind.put(np.full((1, 3), it, np.float32)) for it in (50, -50))
    y = Activation(clamp=10).forward(gate, up, out=Output(quantized=True)).quantized
    np.testing.assert_allclose(oracle.exact(y), -100 / (1 + np.exp(-10)), rtol=1e-6)


@pytest.mark.parametrize("width", [1, 128, 4099, 65536])
def test_fused_codes_are_those_of_the_unfused_sequence(kind, width):
    x, weight = kind.put(sample(3, width, dtype="bfloat16")), kind.put(sample(width))
    values = kind.get(Norm().forward(x, weight))
    assert values.dtype == "bfloat16"
    assert relative_error(values, oracle.norm(kind.get(x), kind.get(weight))) < 2**-8
    fused = Norm().forward(x, weight, out=Output(quantized=True, block="row"))
    assert (fused.values, fused.transposed) == (None, None)
    assert_holds(fused.quantized, oracle.quantize(values, block="row"))


@only(*MUTABLE)
@pytest.mark.parametrize("block", ["tensor", "row", (1, 128)])
def test_an_output_is_filled_and_can_be_given_again(kind, block):
    out = Output(True, True, True, "e5m2", block)
    for x in (X, OTHER, X):
        before, out = out, Activation().forward(kind.put(x), kind.put(GRAD_Y), out=out)
        assert_near(kind, out.values, oracle.activation("silu", x, GRAD_Y))
        values = kind.get(out.values)
        assert_holds(out.quantized, oracle.quantize(values, "e5m2", block))
        assert_holds(out.transposed, oracle.quantize(folded(values).T, "e5m2", block))
    assert all(new is old for new, old in zip(out, before, strict=True))
    assert Norm().forward(kind.put(X), out=out.values) is out.values
    assert Norm().forward(kind.put(X), out=out.quantized) is out.quantized
    assert_holds(out.quantized, oracle.quantize(kind.get(out.values), "e5m2", block))


def test_each_output_has_its_own_scaler(kind):
    inputs = [kind.put(it) for it in (GRAD_Y, X, OTHER)]
    values = [kind.get(it) for it in Activation().backward(*inputs)[:2]]
    for _ in range(2):  # The second call finds the first's trace, with other scalers.
        delayed, dynamic = Scaler.delayed("e5m2"), Scaler.dynamic(margin=2)
        for _ in range(2):
            outs = [Output(quantized=True, scaler=it) for it in (dynamic, delayed)]
            found = Activation().backward(*inputs, grad_x=outs[0], grad_up=outs[1])
        assert_holds(found.x.quantized, oracle.quantize(values[0], margin=2))
        assert_holds(found.up.quantized, oracle.quantize(values[1], "e5m2"))
        assert delayed.pending == oracle.amax(values[1]).item()


@only(*MUTABLE)
@pytest.mark.parametrize(("recipe", "block"), [("row", "row"), ("block", (1, 128))])
def test_a_layer_takes_what_is_already_fp8(kind, recipe, block):
    layer, weight = Linear(recipe), kind.put(sample(134, 134, seed=3))
    both = Output(True, True, True, fp8rt.Context.current(kind.device).native_formats.e4m3, block)
    x, g = (Norm().forward(kind.put(it), out=both) for it in (X, GRAD_Y))
    y, saved = layer.forward(x.values, weight)
    expected = layer.backward(g.values, saved)

    found, saved = layer.forward(x.quantized, weight)
    np.testing.assert_array_equal(kind.get(found), kind.get(y), strict=True)
    assert saved.input is None
    with pytest.raises(fp8rt.Error, match="needs x_transposed"):
        layer.backward(g.values, saved)
    transposes = {"x_transposed": x.transposed, "grad_y_transposed": g.transposed}
    gradients = layer.backward(
        g.quantized, saved, grad_x=kind.put(OTHER), accumulate_grad_x=True, **transposes
    )
    assert_near(kind, gradients.x, kind.get(expected.x) + OTHER)
    assert_near(kind, gradients.weight, kind.get(expected.weight))


def test_an_fp8_input_sets_the_saved_weights_family_and_not_the_dtype():
    x, weight = fp8rt.quantize(X, "e4m3fnuz", "row"), sample(7, 134, dtype="float16")
    y, saved = Linear().forward(x, weight)
    assert (y.dtype, saved.weight.format) == (np.float16, "e4m3fnuz")
    assert Linear().backward(y, saved, wanted="x").x.dtype == np.float16


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cast_rounds_to_nearest(kind, dtype):
    narrow = fp8rt.cast(kind.put(X), dtype)
    np.testing.assert_array_equal(kind.get(narrow), X.astype(dtype), strict=True)
    wide = kind.get(fp8rt.cast(narrow, "float32"))
    np.testing.assert_array_equal(wide, X.astype(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"offline": "sm_90"}])
def test_a_block_can_be_planned(options):
    plan, norm, layer = fp8rt.Plan(fp8rt.Context(**options)), Norm(), Linear()
    swiglu, both = Activation(packed=True), Output(None, True, True, block="row")
    x = plan.cast(placeholder((4, 16, 256), "float32"), "bfloat16")
    gain, weight = placeholder((256,), "float32"), placeholder((512, 256), "bfloat16")
    h, total = plan.norm_forward(norm, x, gain, residual=x, out=both)
    gates, saved = plan.forward(layer, h.quantized, weight)
    y = plan.activation_forward(swiglu, gates)
    g = plan.activation_backward(swiglu, y, gates, grad_x=both).x
    transposes = {"x_transposed": h.transposed, "grad_y_transposed": g.transposed}
    grad_h = plan.backward(layer, g.quantized, saved, **transposes).x
    grad_x, grad_gain, _ = plan.norm_backward(norm, grad_h, total, gain)
    assert (y.shape, g.transposed.shape) == ((4, 16, 256), (512, 64))
    assert (grad_x.shape, grad_x.dtype.name, grad_gain.shape) == (x.shape, "bfloat16", (256,))
    assert all(word in plan.explain() for word in ("norm", "activation", "matmul"))


def test_a_graph_replays_them_on_new_values(device):
    x, stream = fp8rt.Array.from_numpy(OTHER, device), fp8rt.Stream(device)
    with fp8rt.Graph(stream) as graph:
        y = Activation("gelu").forward(Norm("layer").forward(x))
    x.upload(X)
    with stream:
        graph.launch()
        found = y.numpy()
    assert relative_error(found, oracle.activation("gelu", oracle.norm(X, kind="layer"))) < 1e-5


@only("torch")
def test_a_gradient_is_not_dropped_in_silence(kind):
    y = Norm().forward(kind.put(X), kind.put(WEIGHT).requires_grad_(), out=Output(True, True))
    for result in (y.values, y.quantized.dequantize()):
        with pytest.raises(fp8rt.Error, match=r"fp8rt\.torch"):
            result.sum().backward()


REFUSED = {
    "kind is 'batch', but must be one of 'rms', 'layer'": lambda: Norm("batch"),
    "epsilon is 0, but must be a positive": lambda: Norm(epsilon=0),
    "clamp is 1e-60, but must be a positive": lambda: Activation(clamp=1e-60),
    "residual has shape [5, 2, 134]": lambda: Norm().forward(X, residual=X.reshape(5, 2, 134)),
    "weight is 1x133": lambda: Norm().forward(X, WEIGHT[1:]),
    "no residual to add": lambda: Norm().forward(X, out_sum=X.copy()),
    "out asks for no values": lambda: Norm().forward(X, out=Output()),
    "out has a format, a block or a scaler": lambda: Norm().forward(
        X, out=Output(True, block="row")
    ),
    "format is 'e5m2', but the scaler has": lambda: Norm().forward(
        X, out=Output(quantized=True, format="e5m2", scaler=Scaler.dynamic())
    ),
    "no grad_weight to add to": lambda: Norm().backward(X, X, WEIGHT, accumulate=True),
    "always computes": lambda: Norm().backward(X, X, WEIGHT, wanted="weight"),
    "must be [..., 2N]": lambda: Activation(packed=True).forward(X[..., 1:]),
    "second half of x": lambda: Activation(packed=True).forward(X, X),
    "there is no up": lambda: Activation().backward(X, X, grad_up=X.copy()),
    "needs a dtype or an out": lambda: fp8rt.cast(X),
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_arguments_are_named(words):
    with pytest.raises(fp8rt.Error, match=re.escape(words)):
        REFUSED[words]()
