"""Joins the features to the engine: a region, its autograd node, and the choice of a way to run each backward."""
