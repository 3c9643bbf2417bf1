"""AOTAutograd and Inductor: trace a joint graph, run its forward in our node, and compile its backward later."""
