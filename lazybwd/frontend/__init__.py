"""The ways in: what users call, and what takes a graph from Dynamo."""
