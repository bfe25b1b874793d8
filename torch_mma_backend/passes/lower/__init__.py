"""Stage 4: rewrites the graph to call the regions."""
