"""A check of `monotone_hinge` against autograd, for the kernels and for the reference."""

import torch

import monofast as mf
from tests import oracle


def margin_in_a_gap(slopes, active_fraction):
    """Per constraint, a `t` in the widest gap between slopes near that quantile."""
    ordered = slopes.detach().sort(0).values
    padded = torch.cat([ordered[:1] - 1, ordered, ordered[-1:] + 1])
    gaps = padded.diff(dim=0)
    place = torch.linspace(0, 1, len(gaps), dtype=gaps.dtype)[:, None]
    best = (gaps * (1e-3 + ((place - active_fraction).abs() < 0.1))).argmax(0, keepdim=True)
    return (padded[:-1] + gaps / 2).gather(0, best)[0]


def check(case, dtype, device, active_fraction):
    model, x, twin, x64 = case.build(dtype, device)
    signs = torch.randint(-1, 2, (case.widths[-1], case.widths[0]))
    signs[:, 6:] *= torch.rand(case.widths[0])[6:] < 0.1
    signs[-1, 0] = 1
    acc = torch.promote_types(dtype, torch.float32)
    t64 = (
        margin_in_a_gap(oracle.signed_partials(twin, x64, signs), active_fraction).to(acc).double()
    )
    t = t64.to(device, acc, copy=True).requires_grad_()

    actual = mf.monotone_hinge(model, x, signs, t)
    expected = oracle.hinge(twin, x64, signs, t64.requires_grad_())
    assert actual.dtype == acc
    # A hinge is a difference, so its error is relative to the margin as well.
    oracle.assert_matches([actual, t], [expected, t64], dtype)

    upstream = torch.rand(len(t)) + 0.5
    *weights, margin = oracle.gradients(actual, upstream, [*model.parameters(), t])
    *weights64, margin64 = oracle.gradients(expected, upstream, [*twin.parameters(), t64])
    oracle.assert_matches(weights, weights64, dtype)
    oracle.assert_matches(margin, margin64, dtype)
