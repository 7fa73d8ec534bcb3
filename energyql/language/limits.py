"""Sizes past which a model is refused before anything is allocated."""

SOURCE_CHARACTERS = 2_000_000
NESTING = 150
AXES = 12
ELEMENTS = 2**31 - 1
CONSTANT_ELEMENTS = 50_000_000
