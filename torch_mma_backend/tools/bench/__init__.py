"""`torch-mma bench`, which times our kernels against eager and Inductor."""
