"""The experiments of the primal-dual and sign-switch papers; see docs/experiments.md."""
