"""Ways to group samples into batches, and the batches into steps."""
