"""What runs at every step: a region's forward, its autograd node, and the ways to run its backward."""
