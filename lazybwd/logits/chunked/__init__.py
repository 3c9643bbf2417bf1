"""Computes a head and its cross-entropy by chunks of the labelled rows."""
