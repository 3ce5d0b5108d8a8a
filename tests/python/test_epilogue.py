import numpy as np
import pytest

import fp8rt
from frameworks import MUTABLE, only
from oracle import exact, relative_error, sample


def operands(kind):
    a = fp8rt.quantize(kind.put(sample(2, 9, 100)), "e4m3fn", "row")
    return a, fp8rt.quantize(kind.put(sample(50, 100, seed=1)), "e4m3fn", "row")


def test_alpha_a_residual_and_an_activation(kind):
    (a, w), bias, residual = operands(kind), sample(50), sample(2, 9, 50, seed=2)
    for alpha in (-0.5, 0, np.float32(2)):
        options = {"residual": kind.put(residual), "alpha": alpha, "beta": 3, "activation": "relu"}
        y = kind.get(fp8rt.matmul(a, w.T, kind.put(bias), **options))
        expected = np.maximum(alpha * exact(a) @ exact(w).T + bias + 3 * residual, 0)
        assert relative_error(y, expected) < kind.limit


def test_a_factor_in_an_array_is_read_on_every_call():
    one, alpha = fp8rt.quantize(np.ones((1, 1), np.float32), power_of_two=True), np.array(2.0)
    for value in (2, 3):
        alpha[...] = value
        assert fp8rt.matmul(one, one, alpha=alpha) == value


def test_the_result_has_the_residuals_dtype(kind):
    (a, w), residual = operands(kind), sample(2, 9, 50, seed=2).astype(np.float16)
    expected = exact(a) @ exact(w).T + residual
    for y in (
        fp8rt.matmul(a, w.T, residual=kind.put(residual)),
        fp8rt.Linear().forward(a, w, residual=kind.put(residual))[0],
    ):
        assert kind.get(y).dtype == np.float16
        assert relative_error(kind.get(y), expected) < 2e-3


@only(*MUTABLE)
def test_the_residual_may_be_out(kind):
    (a, w), before = operands(kind), sample(2, 9, 50, seed=2)
    y = kind.put(before.copy())
    fp8rt.matmul(a, w.T, residual=y, out=y)
    fp8rt.Linear().forward(a, w, residual=y, out=y)
    assert relative_error(kind.get(y), 2 * exact(a) @ exact(w).T + before) < kind.limit


def test_a_vector_as_b_takes_a_residual(kind):
    a, v = operands(kind)[0], fp8rt.quantize(kind.put(sample(100, seed=3)))
    residual = sample(2, 9, seed=2)
    y = kind.get(fp8rt.matmul(a, v, residual=kind.put(residual)))
    assert relative_error(y, exact(a) @ exact(v) + residual) < kind.limit


def test_a_plan_takes_and_checks_the_epilogue():
    plan = fp8rt.Plan(fp8rt.Context(offline="sm_90"))
    a, w = fp8rt.placeholder((8, 512, 512), "e4m3fn"), fp8rt.placeholder((4096, 512), "e4m3fn")
    residual = fp8rt.placeholder((8, 512, 4096), "bfloat16")
    plan.matmul(a, w.T, residual=residual, alpha=2, activation="gelu")
    plan.forward(fp8rt.Linear(), a, w, residual=residual)
    assert plan.explain().count("epilogue=accumulate out=bfloat16") == 2
    with pytest.raises(fp8rt.Error, match=r"residual has shape \[512, 8, 4096\]"):
        plan.matmul(a, w.T, residual=fp8rt.placeholder((512, 8, 4096), "bfloat16"))
    with pytest.raises(fp8rt.Error, match="activation is 'tanh'"):
        plan.matmul(a, w.T, activation="tanh")


def test_a_delayed_output_takes_no_float32_copy_on_hopper():
    plan = fp8rt.Plan(fp8rt.Context(offline="sm_90"))
    a = fp8rt.placeholder((4096, 512), "e4m3fn")
    plan.matmul(a, a.T, out_scaler=fp8rt.Scaler.delayed("e4m3fn"))
    assert plan.workspace_bytes <= 1024
