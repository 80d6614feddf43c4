"""Where outputs are allocated, how they are filled, and how they leave a worker."""
