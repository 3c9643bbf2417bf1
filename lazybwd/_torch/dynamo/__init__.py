"""Dynamo: the frame being compiled, its settings and logs, and the way back to stock."""
