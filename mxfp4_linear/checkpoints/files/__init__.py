"""A checkpoint's files: finding, reading, copying and writing them."""
