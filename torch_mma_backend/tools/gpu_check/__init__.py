"""The cases of `torch-mma gpu-check`, and the workers that run them. To add a case, add a row to `cases.py`."""
