"""`torch-mma bench`."""
