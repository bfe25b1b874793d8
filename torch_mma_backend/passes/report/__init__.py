"""What the passes tell `explain` and `what_ran`."""
