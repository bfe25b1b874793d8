"""The programs that the demo, the benchmark and `gpu-check` run, and the loading of users' own models."""
