"""Compile kernel source at run time, cache it on disk, and launch it. Shared by CUDA and HIP."""
