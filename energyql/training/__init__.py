"""Objectives, optimisers and the one training loop."""
