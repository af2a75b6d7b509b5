"""Finding, swapping and fusing the layers of a live model."""
