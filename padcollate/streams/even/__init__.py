"""Give every rank the same number of steps: `even_steps`."""
