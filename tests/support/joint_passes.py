"""Acts inside a later compile on the debug backend, as one of Inductor's passes could."""

import contextlib

import torch


@contextlib.contextmanager
def joint_passes():
    """Yields a list. Each function in it at the time is called with each joint graph that AOTAutograd traces."""
    passes = []

    def run(module, _):
        for each in passes:
            each(module.graph)
        return module

    with torch._functorch.config.patch(joint_custom_pass=run):
        yield passes


def assume_every_size(graph):
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), torch.SymInt):
            int(node.meta["val"])
