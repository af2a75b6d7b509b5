"""What our layers are timed beside. Each file imports its library, so load it only on demand."""
