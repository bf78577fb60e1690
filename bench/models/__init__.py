"""Seeded checkpoints for the tests and the benchmarks."""
