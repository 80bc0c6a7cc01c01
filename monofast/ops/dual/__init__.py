"""The ops of a constraint: its probes, its Lagrangian term, and the step of `mu` and `t`."""
