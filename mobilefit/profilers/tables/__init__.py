"""Latency tables: sampling, profiling, storage, and the kernel cost models fitted on them."""
