"""From a dataset to a DataLoader: `make_loader`, measuring lengths, and reading whole batches."""
