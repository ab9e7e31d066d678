"""The contracts between services, generated from `proto/` by `make proto`."""
