"""Gives a hook on an output the gradient that eager would, also if that output feeds other outputs."""
