"""Rewrites and analyses of a backward graph. They know nothing of caches, threads or autograd contexts."""
