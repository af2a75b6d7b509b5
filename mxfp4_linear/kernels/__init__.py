"""The backends, and the dispatch that chooses among them."""
