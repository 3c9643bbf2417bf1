"""A wide linear layer at the end of a region: its loss goes by chunks, and its logits are computed only if read."""
