"""Chooses what a plan's forward saves, on the joint graph, starting from stock's choice."""
