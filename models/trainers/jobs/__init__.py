"""Ordinary training scripts. None knows which backend compiles it."""
