"""Reads a loss in Dynamo's graph: its arguments, and what becomes of its result if that is not reduced."""

import inspect
from typing import Any

import torch
from torch.fx import Node

from lazybwd._torch.dynamo.probe import example
from lazybwd._torch.fx.callees import pytorch_name
from lazybwd.loss_head import steps
from lazybwd.loss_head.steps import OtherForm, is_tensor

_LINEAR_IN_LOSSES = {*steps.RESHAPES, *steps.COPIES, *steps.PRODUCTS, *steps.QUOTIENTS, "sum", "mean", "neg"}


def arguments_of(loss: Node) -> dict[str, Any]:
    bound = inspect.signature(loss.target).bind(*loss.args, **loss.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    arguments = {"label_smoothing": 0.0, **bound.arguments}
    if arguments["weight"] is not None:
        raise OtherForm("its loss has a weight for each class")
    if not is_tensor(arguments["target"]) or example(arguments["target"]).is_floating_point():
        raise OtherForm("its targets are probabilities")
    if example(arguments["target"]).dtype is not torch.int64:
        raise OtherForm(f"its targets are {example(arguments['target']).dtype}")
    if (arguments["size_average"], arguments["reduce"]) != (None, None):
        raise OtherForm("its loss is given size_average or reduce")
    if arguments["reduction"] not in ("mean", "sum", "none"):
        raise OtherForm(f"its reduction is {arguments['reduction']}")
    if isinstance(arguments["label_smoothing"], Node) or not 0 <= arguments["label_smoothing"] <= 1:
        raise OtherForm("its label smoothing is no constant from 0 to 1")
    return arguments


def summing_of(losses: Node) -> list[Node]:
    nodes = [losses]
    while example(nodes[-1]).dim():
        users = list(nodes[-1].users)
        if len(users) != 1 or not _is_linear_in(users[0], nodes[-1]):
            return []
        nodes += users
    return nodes[1:]


def _is_linear_in(node: Node, source: Node) -> bool:
    name = pytorch_name(node)
    if name not in _LINEAR_IN_LOSSES or steps.is_in_place(node) or not is_tensor(node) or node.args.count(source) != 1:
        return False
    if not (name in steps.PRODUCTS or node.args[0] is source) or node.kwargs.keys() - {"dim", "keepdim", "dtype"}:
        return False
    others = [each for each in node.all_input_nodes if each is not source and is_tensor(each)]
    is_constant = not any(example(each).requires_grad for each in others)
    value = example(node)
    return is_constant and value.grad_fn is not None and value.device == example(source).device
