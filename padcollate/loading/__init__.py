"""From a dataset to a DataLoader: `make_loader`, measuring lengths, and `SparseRows`."""
