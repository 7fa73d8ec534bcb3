"""Text to Spec. Never imports torch."""
