"""Spec to Plan. Never imports torch."""
