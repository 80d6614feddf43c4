"""Collate for transformers' models, without importing that library."""
