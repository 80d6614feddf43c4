"""Where outputs are allocated, and how they leave a worker."""
