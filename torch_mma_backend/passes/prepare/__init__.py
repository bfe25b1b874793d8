"""Small edits to the graph, which keep or put matmuls in a form that fuses well."""
