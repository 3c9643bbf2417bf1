"""The ways in and the report: what users call, and what takes a graph from Dynamo."""
