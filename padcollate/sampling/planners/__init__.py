"""Ways to group samples into batches. Stored positions depend on every step of their arithmetic."""
