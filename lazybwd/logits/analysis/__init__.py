"""Finds the heads in Dynamo's graph, and says why a wide layer is none."""
