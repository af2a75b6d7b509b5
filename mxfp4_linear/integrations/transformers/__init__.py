"""Transformers: quantizing while loading, reading checkpoints, and saving."""

import mxfp4_linear.model.loader  # noqa: F401  # names the remedy if Transformers is missing
