"""What eager PyTorch knows while a step runs: the engine's and the thread's state, and what a tensor is."""
