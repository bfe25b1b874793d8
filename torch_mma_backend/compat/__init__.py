"""Every private torch or Triton name that we use, and every difference between their versions."""
