"""The FX passes. Start at `pipeline.py`, which runs the stages: prepare, match, fuse and lower."""
