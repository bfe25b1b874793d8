"""The kernel IR: typed expressions over tiles, and statements with structured control flow.

`nodes` defines them, `ops` builds expressions and checks their types, `builder` collects statements and verifies
them, and `printing` gives Triton's source.
"""
