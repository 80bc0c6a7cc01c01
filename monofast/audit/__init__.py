"""Looks for violations of monotonicity in any model, by calling it."""

from monofast.audit.report import AuditReport, Counterexample
from monofast.audit.run import audit

__all__ = ["AuditReport", "Counterexample", "audit"]
