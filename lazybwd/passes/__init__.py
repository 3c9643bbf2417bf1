"""Rewrites of a backward graph, one a file. They know nothing of caches, threads or autograd contexts."""
