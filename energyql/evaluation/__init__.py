"""Exact sums, annealing, posteriors and mixing diagnostics."""
