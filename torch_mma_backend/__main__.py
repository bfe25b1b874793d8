"""`python -m torch_mma_backend`, which is `torch-mma`."""

import sys

from .tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
