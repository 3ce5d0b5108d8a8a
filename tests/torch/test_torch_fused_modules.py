"""The norms and MLPs of torch.nn, fused, and layers that share an input in any other module."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import RECIPES, assert_same, mlp, sample, saved_by, train

from fp8rt.torch import _passes, convert
from fp8rt.torch._fused import Fused


def results(model, x, call=None):
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x)
    y.backward(sample(*y.shape, device=y.device, seed=1, dtype=y.dtype))
    return [y.detach(), x.grad, *(it.grad for it in model.parameters() if it.grad is not None)]


def assert_within(found, expected, limit):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.float() - theirs.float()).norm() <= limit * theirs.float().norm()


def fused_norm(norm, device="cpu"):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model = nn.ModuleList([copy.deepcopy(norm.to(device)), nn.Linear(2, 2, device=device)])
    assert isinstance(convert(model)[0], Fused)
    return model[0]


def operators(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return [it.name for it in profile.events() if it.name.startswith(("Fp8", "fp8rt::"))]


@pytest.mark.parametrize("recipe", RECIPES)
def test_fusing_an_exact_activation_changes_no_bit(device, recipe):
    fused, unfused = mlp(device, recipe), mlp(device, recipe, fuse=False)
    (found, scalers), (expected, unfused_scalers) = train(fused, range(3)), train(unfused, range(3))
    assert_same(scalers, unfused_scalers)
    # A bias's gradient is summed in another order.
    assert_same(*([it for it in each if it.dim() > 1][:4] for each in (found, expected)))
    assert_within(found, expected, 1e-3)
    assert operators(fused, sample(3, 40, device=device)) == ["Fp8Block"]


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(40),
        nn.LayerNorm(40, eps=0.5, bias=False),
        nn.LayerNorm(40, elementwise_affine=False),
        nn.RMSNorm(40),
        nn.RMSNorm(40, eps=0.5, elementwise_affine=False),
    ],
    ids=repr,
)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_norm_computes_what_pytorchs_does(device, norm, dtype, limit):
    fused = fused_norm(norm := copy.deepcopy(norm).to(dtype), device)
    x = sample(2, 5, 3, 40, device=device, dtype=dtype)
    for each in (x, 1e-4 * x, x.transpose(1, 2), x.transpose(0, 1), x[0, 0, 0], x[:0]):
        assert_within(results(fused, each), results(norm, each), limit)
    assert operators(fused, x) == ["Fp8Block"]


@pytest.mark.parametrize(
    ("norm", "dtype"),
    [
        (nn.LayerNorm([3, 40]), torch.float32),
        (nn.LayerNorm(40, eps=0.0), torch.float32),
        (nn.RMSNorm(40, dtype=torch.float64), torch.float64),
    ],
    ids=repr,
)
def test_an_unusual_norm_is_pytorchs_own(norm, dtype):
    x = sample(5, 3, 40, device="cpu", dtype=dtype)
    assert_same(results(fused_norm(norm), x), results(norm, x))


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_keeps_every_kind_of_derivative(kind):
    fused, x = fused_norm(norm := kind(40)), sample(5, 40, device="cpu")

    def penalty(module):
        return lambda x: torch.autograd.grad(module(x).pow(3).sum(), x, create_graph=True)[0]

    assert_within(results(fused, x, penalty(fused)), results(norm, x, penalty(norm)), 1e-4)
    assert_same(torch.func.jacfwd(fused)(x[0]), torch.func.jacfwd(norm)(x[0]))
    assert_same(torch.vmap(fused)(x), torch.vmap(norm)(x))
    batched = [torch.autograd.functional.jacobian(it, x[0], vectorize=True) for it in (fused, norm)]
    assert_within(batched[:1], batched[1:], 1e-5)


def test_a_second_derivative_meets_each_use_and_each_hook_once():
    fused, found = fused_norm(norm := nn.LayerNorm(40)), []
    for module in (fused, norm):
        x = sample(5, 40, device="cpu").requires_grad_()
        (inner := 2 * x).register_hook(torch.neg)
        loss = module(module(inner).sin()).pow(3).sum()
        found.append(torch.autograd.grad(loss, [x, *module.parameters()], create_graph=True))
    assert_within(*found, 1e-4)


def test_a_norm_gives_the_layout_that_it_did():
    x = sample(2, 5, 3, 40, device="cpu").transpose(1, 2)
    assert fused_norm(nn.LayerNorm(40))(x).stride() == nn.LayerNorm(40)(x).stride()


def test_kept_weights_and_all_biases_may_change_before_backward():
    model, x = mlp("cpu", "row", keep_weight=True), sample(5, 40, device="cpu")
    expected = results(model, x)

    def call(x):
        y = model(x)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 1
        return y

    assert_same(results(model, x, call), expected)


def test_a_patched_activation_or_method_takes_effect(monkeypatch):
    original = nn.TransformerEncoderLayer(40, 4, 72, 0.0, nn.GELU())
    fused, unfused = (convert(copy.deepcopy(original), fuse=on) for on in (True, False))
    x = sample(9, 2, 40, device="cpu")
    for kind, name in ((nn.GELU, "forward"), (nn.TransformerEncoderLayer, "_ff_block")):
        with monkeypatch.context() as patch:
            patch.setattr(kind, name, lambda _, x: -3 * x)
            assert_within(results(fused, x), results(unfused, x), 0.02)


def test_a_wrong_width_is_refused_as_before():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fused_norm(nn.LayerNorm(40, elementwise_affine=False))(torch.ones(2, 41))


def test_a_norm_far_from_any_fp8_layer_is_left():
    model = nn.ModuleDict({"critic": nn.ModuleList([nn.LayerNorm(4)]), "layer": nn.Linear(4, 4)})
    assert type(convert(model)["critic"][0]) is nn.LayerNorm


@pytest.mark.parametrize(
    "activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(inplace=True), nn.ReLU()], ids=repr
)
def test_a_sequence_fuses_each_mlp_with_its_norm(device, activation):
    def part():
        return nn.LayerNorm(40), nn.Linear(40, 72), activation, nn.Dropout(0.5), nn.Linear(72, 40)

    original = nn.Sequential(nn.Tanh(), *part(), *part()[1:], nn.Tanh()).to(device).eval()
    fused, unfused = (convert(copy.deepcopy(original), fuse=on) for on in (True, False))
    x = sample(3, 9, 40, device=device)
    assert_within(results(fused, x), results(unfused, x), 0.02)
    assert operators(fused, x) == ["Fp8Block"] * 2
    assert_within([fused[2:7](x)], [unfused[2:7](x)], 0.02)
    found = []
    for model in (fused, unfused):
        torch.manual_seed(1)
        found.append(results(model.train(), x))
    assert_within(*found, 0.02)


@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
@pytest.mark.parametrize("activation", ["relu", "gelu", torch.tanh])
def test_pytorchs_transformer_layers_fuse_their_mlp(device, kind, activation):
    original = kind(40, 4, 72, 0.0, activation, device=device)
    fused, unfused = (convert(copy.deepcopy(original), fuse=on) for on in (True, False))
    x = sample(9, 2, 40, device=device)

    def call(model):
        return lambda x: model(x, x) if kind is nn.TransformerDecoderLayer else model(x)

    assert_within(results(fused, x, call(fused)), results(unfused, x, call(unfused)), 0.02)
    norms = 3 if kind is nn.TransformerDecoderLayer else 2
    assert operators(call(fused), x).count("Fp8Block") == norms + isinstance(activation, str)


@pytest.mark.parametrize("trained", ["", "0.", "1.", "3."])
def test_a_compiled_block_counts_the_flops_of_its_layers(trained):
    layers = nn.LayerNorm(40), nn.Linear(40, 72), nn.ReLU(), nn.Linear(72, 24)
    original, x, counts = nn.Sequential(*layers), sample(6, 40, device="cpu"), []
    for name, parameter in original.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    for model in (original, convert(copy.deepcopy(original))):
        # Without the hooks by which it tracks modules, as when it counts a compiler's graph.
        with torch.utils.flop_counter._FlopCounterMode(counter := FlopCounterMode(display=False)):
            model(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert torch.ops.fp8rt.block in counter.get_flop_counts()["Global"]
    assert counts[0] == counts[1]


class Readers(nn.Module):
    """Three layers that read one input, in a module that fp8rt does not know."""

    def __init__(self, between=None):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(40, 24) for _ in range(3))
        self.between = between

    def forward(self, x):
        x = x * 1
        q = self.q(x)
        if self.between:
            self.between(x)
        return q + self.k(x) + self.v(x)


def held_bytes(model, x):
    return sum({it.data_ptr(): it.nbytes for it in saved_by(model, x)[1]}.values())


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_that_read_one_input_save_it_once(device, recipe):
    shared, apart = (convert(Readers().to(device), recipe, fuse=on) for on in (True, False))
    x = sample(512, 40, device=device)
    assert_same(results(shared, x), results(apart, x))
    assert held_bytes(shared, x) <= held_bytes(apart, x) - 2 * x.numel()


@pytest.mark.parametrize("recipe", ["row", "tensor", "block"])
def test_compiled_layers_quantize_one_input_once(device, recipe, monkeypatch):
    torch.compiler.reset()
    model, x = convert(Readers().to(device), recipe), sample(512, 40, device=device)
    expected, passes, run = results(model, x), [], _passes.run
    monkeypatch.setattr(_passes, "run", lambda *given: passes.append(given[0]) or run(*given))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(results(model, x, compiled), expected)
    assert passes.count(_passes._QUANTIZE) == 1


WRITES = {
    "in place": lambda x: x.mul_(3),
    "through a view": lambda x: x[1:].add_(1),
    "through data": lambda x: x.data.mul_(3),
    "through numpy": lambda x: x.detach().numpy().fill(0.5),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_layer_sees_what_was_written_since_the_last_one_read(write):
    shared, apart = (convert(Readers(WRITES[write]), fuse=on) for on in (True, False))
    x = sample(32, 40, device="cpu")
    found, expected = results(shared, x), results(apart, x)
    if write in ("through data", "through numpy"):
        # Autograd cannot see these, so q's gradient comes from the new values, as nn.Linear's does.
        expected[2] = expected[4]
    assert_same(found, expected)
    with torch.inference_mode():
        assert_same(shared(x), apart(x))
    if write in ("in place", "through a view"):
        compiled = torch.compile(shared, fullgraph=True, backend="aot_eager")
        assert_same(results(shared, x, compiled), expected)


def test_a_checkpoint_may_hold_only_some_of_the_readers():
    model, x = convert(Readers()), sample(32, 40, device="cpu")

    def call(x):
        q = model.q(x)
        return q + checkpoint(lambda x: model.k(x) + model.v(x), x, use_reentrant=False)

    assert_within(results(model, x, call), results(model, x), 1e-6)


@pytest.mark.parametrize("ending", ["backward", "drop"])
def test_the_shared_copy_does_not_outlive_its_use(ending):
    model, x = convert(Readers()), sample(32, 40, device="cpu")
    y = model.q(x)
    saved = weakref.ref(y.grad_fn.saved_tensors[1])
    y = y + model.k(x)
    assert saved() is not None
    if ending == "backward":
        y.sum().backward()
    else:
        del y
    gc.collect()
    assert saved() is None
