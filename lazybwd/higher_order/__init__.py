"""Serves `create_graph=True`, by compiling a region's derivative as another region."""
