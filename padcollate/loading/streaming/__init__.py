"""The `Loader` of a stream or of any other iterable dataset."""
