"""Batch data that has no length: `BucketStream` and `PackingStream`, and `even_steps`."""
