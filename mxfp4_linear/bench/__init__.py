"""What `mxfp4-linear bench` measures, and how."""
