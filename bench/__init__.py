"""The benchmarks that run other libraries. They are not installed."""
