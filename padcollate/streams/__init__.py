"""Batch data that has no length: `BucketStream` and `PackingStream`."""
