"""Changes to torch.compile that the user asks for. Only `frontend/` imports them."""
