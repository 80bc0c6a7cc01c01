"""Training under a monotonicity constraint."""
