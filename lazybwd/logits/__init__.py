"""Splits a wide head from its body, and returns logits that are computed only if somebody reads them."""
