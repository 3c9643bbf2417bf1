"""Finds a wide linear layer under a cross-entropy, and computes the two by chunks of the labelled rows."""
