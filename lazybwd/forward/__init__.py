"""The state of one forward, and the backward that runs from its saved tensors."""
