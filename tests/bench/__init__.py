"""Benchmarks against peers; see docs/performance.md."""
