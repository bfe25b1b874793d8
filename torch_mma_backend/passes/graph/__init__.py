"""How the passes see an FX graph: its nodes, its dataflow and its sizes."""
