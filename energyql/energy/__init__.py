"""Spec to torch: units, terms and the target distribution."""
