"""NNX scalers survive each of the ways in which Flax's guide saves a model."""

import jax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from layer_oracle import assert_same, passes

import fp8rt
from fp8rt.jax import Scaler, Scalers, update
from fp8rt.jax.nnx import Linear
from oracle import sample

X, GRAD_Y = sample(8, 32), sample(8, 16)


def make(history=2, scale=1.0):
    def scalers():
        return Scalers(Scaler.delayed("e4m3fn", history), Scaler.static("e4m3fn", scale))

    options = {"kernel_init": nnx.initializers.uniform(1), "rngs": nnx.Rngs(0)}
    return nnx.List([Linear(32, 16, scalers_init=scalers, **options)])


@pytest.fixture(scope="module")
def trained():
    graph, state = nnx.split(make(scale=2**-8))
    seen = jax.jit(passes(lambda state: nnx.merge(graph, state)[0](X)))(GRAD_Y, state)[1]
    return update(state, seen)


def through_orbax(folder, tree, *target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", *target)


@pytest.mark.parametrize("has_target", [False, True])
def test_replace_by_pure_dict(trained, tmp_path, has_target):
    state = nnx.state(nnx.eval_shape(make))
    target = [nnx.to_pure_dict(nnx.state(make()))] if has_target else []
    nnx.replace_by_pure_dict(state, through_orbax(tmp_path, nnx.to_pure_dict(trained), *target))
    assert_same(state, trained)


def test_msgpack_with_a_target_or_without(trained):
    saved, state = serialization.to_bytes(nnx.to_pure_dict(trained)), nnx.state(make())
    nnx.replace_by_pure_dict(state, serialization.msgpack_restore(saved))
    assert_same(state, trained)
    of_1_0 = serialization.to_bytes(nnx.to_pure_dict(trained, nnx.Variable.get_raw_value))
    for each in (saved, of_1_0):
        state = nnx.state(make())
        nnx.replace_by_pure_dict(state, serialization.from_bytes(nnx.to_pure_dict(state), each))
        assert_same(state, trained)


def test_a_state_as_it_is(trained, tmp_path):
    assert_same(through_orbax(tmp_path, trained, nnx.state(make())), trained)


@pytest.mark.parametrize("extract", [None, nnx.Variable.get_raw_value], ids=["today's", "1.0's"])
def test_update_takes_a_pure_dict(trained, tmp_path, extract):
    restored = nnx.restore_int_paths(through_orbax(tmp_path, nnx.to_pure_dict(trained, extract)))
    nnx.update(model := make(), restored)
    assert_same(nnx.state(model), trained)
    with pytest.raises(fp8rt.Error, match=r"input scaler has a state of shape \(6,\), but"):
        nnx.update(make(history=3), restored)
    with pytest.raises(fp8rt.Error, match=r"load it with nnx\.update"):
        nnx.merge(nnx.graphdef(model), nnx.to_pure_dict(trained, lambda _: [None] * 3))


def test_a_pure_dict_of_release_1_0_takes_a_target_of_raw_values(trained, tmp_path):
    state = nnx.state(make())
    saved, target = (
        nnx.to_pure_dict(each, nnx.Variable.get_raw_value) for each in (trained, state)
    )
    nnx.replace_by_pure_dict(state, through_orbax(tmp_path, saved, target))
    assert_same(state, trained)


def test_merge_takes_a_pure_dict_that_kept_its_scalers(trained):
    assert_same(nnx.state(nnx.merge(nnx.graphdef(make()), nnx.to_pure_dict(trained))), trained)
