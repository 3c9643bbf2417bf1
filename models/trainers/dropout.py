"""Finds a job's dropout. Compiled dropout draws other masks than eager's, so weights are compared without it."""

import gc

from torch import nn


def rates() -> list[tuple[nn.Module, str]]:
    """Each attribute of a module that holds a rate above zero."""
    modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
    return [
        (module, name)
        for module in modules
        for name, value in vars(module).items()
        if type(value) is float and value and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))
    ]


def switch_off() -> None:
    for module, name in rates():
        setattr(module, name, 0.0)
