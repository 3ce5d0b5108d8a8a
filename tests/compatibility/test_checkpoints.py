"""Checkpoints that were made through Python with release 1.0 load whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import fp8rt

STORED = Path(__file__).with_name("1.0") / "checkpoints"
X = np.array([[1, -2, 7, 0], [0, 4, 0, -3.5]], np.float32)


def test_a_pickled_scaler_and_weight():
    scaler, weight = pickle.loads((STORED / "numpy.pickle").read_bytes())
    assert (scaler.history.tolist(), scaler.scale) == ([7, 0], 1 / 64)
    assert (weight.format, weight.block) == ("e5m2", "column")
    assert weight.scales().tolist() == [[2**-13, 2**-13]]
    np.testing.assert_array_equal(weight.dequantize(), X.T)


def test_pytorchs_scalers():
    torch = pytest.importorskip("torch")
    model = fp8rt.torch.convert(torch.nn.Sequential(torch.nn.Linear(4, 2)), "delayed")
    saved = torch.load(STORED / "torch.pt")
    model.load_state_dict(saved["model"])
    fp8rt.torch.Scalers(model).load_state_dict(saved["scalers"])
    amaxes = {role: scaler.history[0] for role, scaler in model[0].scalers.items()}
    assert amaxes == {"input": 7, "weight": 14, "gradient": 1}


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_flaxs_scalers_keep_their_paths_and_layout(library):
    flax = pytest.importorskip("flax")
    import jax

    from fp8rt.jax import Scalers, linen, nnx

    def scalers():
        return Scalers.delayed(2)

    if library == "linen":
        state = linen.Dense(2, scalers_init=scalers).init(jax.random.key(0), X)
    else:
        state = flax.nnx.state(nnx.Linear(4, 2, scalers_init=scalers, rngs=flax.nnx.Rngs(0)))
    leaves, tree = jax.tree.flatten_with_path(state)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    with np.load(STORED / f"{library}.npz") as saved:
        assert set(saved) == set(paths)
        loaded = tree.unflatten([saved[path] for path in paths])
    found = jax.tree.leaves(loaded, lambda node: isinstance(node, fp8rt.jax.Scaler))
    found = [each for each in found if isinstance(each, fp8rt.jax.Scaler)]
    assert [each.history.tolist() for each in found] == [[7, 0], [14, 0], [21, 0]]
    assert found[0].scale == 1 / 64


def test_pickled_jax_scalers():
    pytest.importorskip("jax")
    scalers = pickle.loads((STORED / "jax.pickle").read_bytes())
    assert [each.history.tolist() for each in scalers] == [[7, 0], [14, 0], [21, 0]]
    assert scalers.input.quantize(X)[0].scales.tolist() == [[1 / 64]]
    assert scalers.gradient.quantize(X)[0].codes.dtype.name == "float8_e5m2"
