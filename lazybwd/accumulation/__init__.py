"""Adds each gradient into its `.grad` where it is computed, so that no second set of gradients exists."""
