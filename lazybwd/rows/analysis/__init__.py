"""Finds the dead rows of an ATen graph, as formulas over its masks, labels and tangents."""
