"""The public contracts, generated from `proto/` by `make proto`."""
