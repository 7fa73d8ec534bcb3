"""Data binding, readers, writers and checkpoints."""
