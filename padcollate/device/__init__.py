"""Move batches to a GPU while the model runs: `prefetch`."""
