"""Splits a head from its body, and returns logits that are computed when they are first read."""
