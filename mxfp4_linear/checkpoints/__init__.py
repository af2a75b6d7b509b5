"""Checkpoints on disk: their files and formats, the converter, and inspection."""
