"""The text that calibration and evaluation run on."""
