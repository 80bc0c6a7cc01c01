"""Imports and uses monofast without each private name of torch in turn, for test_layout.py.

Torch needs these names itself, so they are hidden from the lookups in `_compat.py` and not deleted.
Each trial has a forked process. The output is JSON, from each name to its failure or to null.
"""

import builtins
import json
import multiprocessing
import pkgutil
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch import nn

SIGNS = [1, 0, -1]


def import_without(hidden):
    """Imports monofast, and returns the names that `_compat.py` has looked for."""
    asked = []

    def is_hidden(name):
        if sys._getframe(2).f_globals["__name__"] != "monofast._compat":
            return False
        asked.append(name)
        return name in hidden

    def resolve_name(name, real=pkgutil.resolve_name):
        return real("torch:no_such_name" if is_hidden(name) else name)

    def hasattr(owner, name, real=builtins.hasattr):
        return not is_hidden(name) and real(owner, name)

    with (
        mock.patch.object(pkgutil, "resolve_name", resolve_name),
        mock.patch.object(builtins, "hasattr", hasattr),
    ):
        from monofast import _compat
    assert sorted(_compat.MISSING) == sorted(hidden)
    return asked


def results():
    """Returns what each feature computes, also under hooks, modes and transforms."""
    import monofast as mf

    torch.manual_seed(0)
    x, found = torch.randn(16, 3), {}
    fused = mf.FusedMLP(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    hooked = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    hooked[1].register_forward_hook(lambda _, __, y: 2 * y)
    normed = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    models = {
        "fused": fused,
        "hooked": hooked,
        "normed": normed,
        "switch": mf.SwitchMLP(SIGNS, [8]),
    }
    for name, model in models.items():
        constraint = mf.MonotoneConstraint(model, SIGNS, n_probes=8)
        optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), 0.01), constraint)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x).square().mean() + constraint(x)).backward()
            optimizer.step()
        found[name] = [model(x), mf.input_partials(model, x), constraint.mu, constraint.t]
        found[name].append(mf.monotone_hinge(model, x, SIGNS, 0.5))
    found["transforms"] = [torch.func.vmap(torch.func.jacrev(fused))(x)]
    with torch.autograd.forward_ad.dual_level():
        y = fused(torch.autograd.forward_ad.make_dual(x, x))
        found["transforms"].append(torch.autograd.forward_ad.unpack_dual(y).tangent)
    with torch.device("cpu"):
        found["default device"] = [fused(x)]
    handle = nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1)
    found["global hook"] = [fused(x)]
    handle.remove()
    return {name: [value.tolist() for value in values] for name, values in found.items()}


def trial(hidden):
    return import_without(hidden), results()


def forked(hidden):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(trial, hidden).result()


def main():
    warnings.filterwarnings("ignore", "monofast has no native kernels")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    # Each trial would otherwise spend seconds on what these two import at their first call.
    torch.optim.SGD([torch.zeros(1)])
    with torch.autograd.forward_ad.dual_level():
        torch.autograd.forward_ad.make_dual(torch.zeros(1), torch.zeros(1))
    names, expected = forked([])
    failures = {}
    for label, hidden in {**{name: [name] for name in names}, "all": names}.items():
        try:
            torch.testing.assert_close(forked(hidden)[1], expected, rtol=1e-9, atol=1e-12)
            failures[label] = None
        except Exception:
            failures[label] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main()
