"""Private APIs of FX nodes, operators and symbolic sizes."""
