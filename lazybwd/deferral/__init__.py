"""Leaves the outputs that nobody reads to be computed on first use, by splitting Dynamo's graph before it is traced."""
