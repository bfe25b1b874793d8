"""Pure functions from a region and a target to a plan. No FX, no device."""
