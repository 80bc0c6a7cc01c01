"""Looks for violations of monotonicity in any model, by calling it."""

from monofast.auditing.api import audit
from monofast.auditing.report import AuditReport, Counterexample

__all__ = ["AuditReport", "Counterexample", "audit"]
