"""Reports, benchmarks and the command line."""
