"""A tensor whose memory holds minus its values, as that of `z.conj().imag` does."""

import pytest
import torch

import monofast as mf
from tests import backends, oracle

SIGNS = [[1, 0, -1], [0, 1, 0]]
OPS = {
    "mlp": lambda x, w, b, v: mf.ops.fused_mlp(x, [w, v], [b, None]),
    "partials": lambda x, w, b, v: mf.ops.input_partials(x, [w, v], [b, None]),
    "hinge": lambda x, w, b, v: mf.ops.monotone_hinge(x, [w, v], [b, None], SIGNS, b[:3]),
    "switch": lambda x, w, b, v: mf.switch_linear(x, w, b, "tanh", "output"),
}


def twin(name, x, w, b, v):
    def model(rows):
        return (rows @ w.T + b).relu() @ v.T

    if name == "switch":
        return (x @ w.clamp(min=0).T + b).tanh() - (x @ w.clamp(max=0).T + b).tanh()
    if name == "hinge":
        return oracle.hinge(model, x, SIGNS, b[:3])
    return model(x) if name == "mlp" else oracle.partials(model, x)


def negated(tensor):
    """The same values, contiguous and lazily negated."""
    memory = torch.cat([tensor.new_zeros(1), -tensor.flatten(), tensor.new_zeros(1)])
    pairs = memory[: len(memory) // 2 * 2].view(-1, 2)
    view = torch.view_as_complex(pairs).conj().imag.as_strided(tensor.shape, tensor.stride())
    assert view.is_neg() and view.is_contiguous() and torch.equal(view, tensor)
    return view


@pytest.mark.parametrize("name", OPS)
def test_every_input_and_the_upstream_gradient_keep_their_sign(device, name):
    exact = [torch.randn(shape, dtype=torch.float64) for shape in [(5, 3), (4, 3), (4,), (2, 4)]]
    inputs = [negated(tensor.to(device)).requires_grad_() for tensor in exact]
    expected = twin(name, *[t.requires_grad_() for t in exact])
    upstream = torch.randn(expected.shape, dtype=torch.float64)
    if name == "switch":
        kernels = backends.switch_kernels([3, 4], torch.float64, device)
    else:
        kernels = backends.network_kernels(name, [3, 4, 2], torch.float64, device)
    with backends.assert_runs(device, kernels):
        actual = OPS[name](*inputs)
        gradients = oracle.gradients(actual, negated(upstream.to(device)), inputs)
    oracle.assert_matches(
        [actual, *gradients],
        [expected, *oracle.gradients(expected, upstream, exact)],
        torch.float64,
    )


def test_a_dual_step_updates_negated_state():
    model, x = oracle.mlp(3, 8, 1), torch.randn(16, 3)
    plain, other = (mf.MonotoneConstraint(model, [1, 0, -1]) for _ in range(2))
    for _ in range(2):
        other.mu, other.box = negated(other.mu.clone()), negated(other.box.clone())
        for constraint in (plain, other):
            constraint(x).backward()
            constraint.step()
    assert torch.equal(other.mu, plain.mu) and torch.equal(other.box, plain.box)
