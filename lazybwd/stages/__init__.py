"""Runs a backward as a chain of autograd nodes, so that hooks get each gradient as soon as it is finished."""
