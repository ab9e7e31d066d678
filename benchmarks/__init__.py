"""Benchmarks. `README.md` in this folder gives the method."""
