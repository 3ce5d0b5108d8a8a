"""Small models, and what docs/numerics.md says that their layers compute."""

import numpy as np
import torch
from torch import nn

import fp8rt
import fp8rt.torch
import oracle

RECIPES = ["tensor", "row", "block", "mx", "delayed"]
# The input's block, the weight's, and whether the gradient is e5m2.
_BLOCKS = {
    "tensor": ("tensor", "tensor", True),
    "delayed": ("tensor", "tensor", True),
    "row": ("row", "row", False),
    "block": ((1, 128), (128, 128), False),
    "mx": ((1, 32), (1, 32), False),
}


def host(tensor):
    return tensor.detach().float().cpu().numpy()


def sample(*shape, device, seed=0, dtype=torch.float32):
    return torch.from_numpy(oracle.sample(*shape, seed=seed)).to(device, dtype)


def misaligned(tensor):
    """A copy at an odd address, as in a mapped file whose header has an odd length."""
    memory = bytearray(1 + tensor.nbytes)
    memory[1:] = tensor.detach().numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def rounded(x, format, block, amax=None):
    return oracle.decode(*oracle.quantize(x, format, block, given=amax), format, block)


def expected_products(recipe, x, weight, grad_y, amaxes=(None, None, None)):
    """y without a bias, grad_x and grad_weight, in float64. Delayed scalers give `amaxes`."""
    native = fp8rt.Context.current(x.device).native_formats
    e4m3, e5m2 = native.e4m3, native.e5m2
    block, weight_block, is_wide = _BLOCKS[recipe]
    x, w, g = (oracle.folded(host(each)) for each in (x, weight, grad_y))
    qx, qx_t = (rounded(each, e4m3, block, amaxes[0]) for each in (x, x.T))
    qw, qw_t = (rounded(each, e4m3, weight_block, amaxes[1]) for each in (w, w.T))
    qg, qg_t = (rounded(each, e5m2 if is_wide else e4m3, block, amaxes[2]) for each in (g, g.T))
    return qx @ qw.T, qg @ qw_t.T, qg_t @ qx_t.T


def assert_near(found, expected, name="the result"):
    """Within the documented limit of a matmul, and one rounding to the result's dtype."""
    limit = (1e-3 if found.is_cuda else 1e-5) + torch.finfo(found.dtype).eps / 2
    expected = host(expected) if isinstance(expected, torch.Tensor) else expected
    error = oracle.relative_error(host(found).reshape(expected.shape), expected)
    assert error <= limit, f"{name} is off by {error:.3g}, and the limit is {limit:.3g}"


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_layer(layer, recipe, x, amaxes=(None, None, None), call=None):
    """Runs both passes, and holds every result to the oracle."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = (call or layer)(x)
    grad_y = sample(*y.shape, device=y.device, seed=1, dtype=y.dtype)
    y.backward(grad_y)
    product, grad_x, grad_weight = expected_products(recipe, x, layer.weight, grad_y, amaxes)
    assert_near(y, product if layer.bias is None else product + host(layer.bias), "y")
    assert_near(x.grad, grad_x, "grad_x")
    assert_near(layer.weight.grad, grad_weight, "grad_weight")
    if layer.bias is not None:
        assert_near(layer.bias.grad, oracle.folded(host(grad_y)).sum(0, np.float64), "grad_bias")
    return y, x.grad


def mlp(device, recipe=None, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(40, 136), nn.ReLU(), nn.Linear(136, 40)).to(device)
    return model if recipe is None else fp8rt.torch.convert(model, recipe, **options)


def batch(step, device):
    """Their sizes differ from step to step, so that a delayed scale is never a dynamic one."""
    return sample(24, 40, device=device, seed=step) * (1 + step % 3)


def train(model, steps, call=None, scalers=None):
    """Plain gradient descent. It gives every output and gradient, and then the scalers' state."""
    scalers, seen = scalers or fp8rt.torch.Scalers(model), []
    for step in steps:
        x = batch(step, next(model.parameters()).device).requires_grad_()
        y = (call or model)(x)
        y.square().mean().backward()
        seen += [y.detach().clone(), x.grad.clone()]
        seen += [each.grad.clone() for each in model.parameters()]
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-3 * parameter.grad
        model.zero_grad()
        scalers.update()
    return seen, scalers.state_dict()


def steps_seen(layer):
    return [np.count_nonzero(scaler.history) for scaler in layer.scalers.values()]


def pending(layer):
    return [scaler.pending for scaler in layer.scalers.values()]


def peak(tensor):
    return tensor.detach().abs().max().item()


def saved_by(function, *arguments):
    """The function's result, and the tensors that autograd keeps for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*arguments), saved
