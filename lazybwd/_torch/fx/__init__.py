"""FX graphs, operators and symbolic sizes, in a form that outlives the ShapeEnv that they were traced in."""
