"""Batch data that has no length: `BucketStream` and `PackingStream`, and `even_steps`.

A reader is one worker of one rank. Each is dealt a share of the source (`shares`), takes a buffer
of samples from its files (`files`), and turns that into batches (`batchers`). With each
batch it gives a mark, which says what is left of its share (`reading`).
"""
