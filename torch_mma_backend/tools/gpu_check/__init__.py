"""`torch-mma gpu-check`, which holds every kind of kernel to float64. To add a case, add a row to `cases.py`."""
