"""Runs a region again from its inputs, for a backward that the saved tensors cannot serve."""
