"""Finds the heads in Dynamo's graph, and says why any other wide layer is not a head."""
