"""Choose which samples share a batch."""
