"""The only code that touches private PyTorch APIs or asks for its version."""
