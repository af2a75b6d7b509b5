"""What calibration computes, apart from when it runs."""
