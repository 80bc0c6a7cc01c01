"""Lets pickles find the classes that have moved since an earlier release.

A pickle names each class by its module path. Importing monofast enters the old paths in
`sys.modules`, where the unpickler looks first.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from monofast.auditing.report import AuditReport, Counterexample, Curves
from monofast.functional import ExecutionPath
from monofast.network.activations import Activation, make_activation
from monofast.network.graph import SignedColumns
from monofast.spec.monotone import Requirement


class _Dropped:
    """Stands for derived state, which the object that held it builds again."""

    def __new__(cls, *_: Any) -> "_Dropped":
        return super().__new__(cls)


class _FirstActivation:
    """Format version 1 saved an activation as a label, a family and the kernels' numbers."""

    def __new__(cls, label: str, *numbers: Any) -> Activation:  # type: ignore[misc]
        name, _, setting = label.removesuffix(")").partition("(")
        return make_activation(name, *([float(setting)] if setting else []))


MOVED: dict[str, Any] = {
    "monofast.audit.report.AuditReport": AuditReport,
    "monofast.audit.report.Counterexample": Counterexample,
    "monofast.audit.report.Curves": Curves,
    "monofast.functional.Path": ExecutionPath,
    "monofast.ops.switch_activation.Activation": _FirstActivation,
    "monofast.ops.switch_reference.Columns": SignedColumns,
    "monofast.ops.table.Table": _Dropped,
    "monofast.spec.Constraint": Requirement,
    "monofast.training.ledger.Ledger": _Dropped,
}


def install() -> None:
    for path, successor in MOVED.items():
        module, _, name = path.rpartition(".")
        setattr(_module(module), name, successor)
        # If the unpickler is what imports monofast, it goes on to import this package.
        _module(module.rpartition(".")[0])


def _module(name: str) -> ModuleType:
    """Returns the module of this name, which is an empty one if it no longer exists."""
    return sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))
