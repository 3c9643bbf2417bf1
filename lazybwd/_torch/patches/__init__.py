"""Changes to torch.compile that the user asks for. Only `frontend/` and `backend.py` import them."""
