"""What to quantize and how, and what we know of architectures."""
