"""Checks of particular file formats, for damage that the decoders would pass over."""
