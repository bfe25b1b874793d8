"""Rewrites the graph to call the regions."""
