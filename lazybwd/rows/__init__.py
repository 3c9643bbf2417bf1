"""Skips the rows that cannot reach a result, such as padding."""
