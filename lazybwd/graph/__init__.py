"""Our own view of an FX graph: sizes that outlive their ShapeEnv, the kinds of operator, and walks."""
