"""Looks for violations of monotonicity in any model, by calling it.

In this package, a *blank* is a missing value, the *levels* of a discrete feature are the values
that it can take, a *drop* is a change of the output against the constraint's sign, and the *pilot*
is a small sample of rows and box points on which the audit calibrates itself.
"""

from monofast.auditing.api import audit
from monofast.auditing.report import AuditReport, Counterexample

__all__ = ["AuditReport", "Counterexample", "audit"]
