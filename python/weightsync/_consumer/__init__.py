"""The inference worker's side."""
