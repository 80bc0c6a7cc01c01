"""A check of `monotone_hinge` against autograd, for the kernels and for the reference."""

import torch

import monofast as mf
from tests import backends, oracle


def margin_in_a_gap(slopes, active_fraction, least_gap):
    """Per constraint, a `t` in the widest gap between slopes near that quantile.

    Where those gaps are so narrow that rounding could move a slope across `t`, it goes elsewhere.
    """
    ordered = slopes.detach().sort(0).values
    padded = torch.cat([ordered[:1] - 1, ordered, ordered[-1:] + 1])
    gaps = padded.diff(dim=0)
    place = torch.linspace(0, 1, len(gaps), dtype=gaps.dtype)[:, None]
    distance = ((place - active_fraction).abs() - 0.1).clamp(min=0)
    best = (gaps.clamp(max=1) - 1e3 * distance - 1e6 * (gaps < least_gap)).argmax(0, keepdim=True)
    return (padded[:-1] + gaps / 2).gather(0, best)[0]


def check(case, dtype, device, active_fraction, fused=True):
    """With `fused=False`, the reference must run in place of the kernels."""
    model, x, twin, x64 = case.build(dtype, device)
    signs = torch.randint(-1, 2, (case.widths[-1], case.widths[0]))
    signs[:, 6:] *= torch.rand(case.widths[0])[6:] < 0.1
    signs[-1, 0] = 1
    acc, slopes = (
        torch.promote_types(dtype, torch.float32),
        oracle.signed_partials(twin, x64, signs),
    )
    least_gap = oracle.TOLERANCE[dtype] * slopes.square().mean().sqrt()
    t64 = margin_in_a_gap(slopes, active_fraction, least_gap).to(acc).double()
    t = t64.to(device, acc, copy=True).requires_grad_()
    upstream = torch.rand(len(t)) + 0.5

    # The op drops the outputs that have no constraint.
    widths, n_features = [*case.widths[:-1], int(signs.any(1).sum())], int(signs.any(0).sum())
    kernels = backends.network_kernels("hinge", widths, dtype, device, n_features) if fused else ()
    with backends.assert_runs(device, kernels):
        actual = mf.monotone_hinge(model, x, signs, t)
        *gradients, margin = oracle.gradients(actual, upstream, [*model.parameters(), t])
    assert actual.dtype == acc

    expected = (t64.requires_grad_() - slopes).relu().mean(0)
    *gradients64, margin64 = oracle.gradients(expected, upstream, [*twin.parameters(), t64])
    oracle.assert_matches(margin, margin64, acc)  # it only counts the active rows

    # The terms are those of the active slopes. Rows with equal masks have equal rounding errors,
    # which do not average out, so the mean over rows is as inexact as a typical row.
    squared, active = oracle.SquaredTerms(twin, x64), (slopes < t64).double()
    terms = (squared.partials()[:, signs != 0] * active).mean(0) * active.mean(0)
    terms = [terms, *oracle.gradients(terms, upstream.square(), squared.parameters())]
    atol = oracle.atol(terms, dtype)
    oracle.assert_matches([actual, *gradients], [expected, *gradients64], dtype, atol)
