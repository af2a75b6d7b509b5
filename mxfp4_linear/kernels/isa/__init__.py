"""Static checks and counts on the machine code of gfx942 and gfx950 kernels."""
