"""Plan to Triton source."""
