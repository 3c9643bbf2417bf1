"""The graph that Dynamo hands over: its inputs and outputs, copies and repairs of it, and what only stock can serve.

Private APIs:
- `InstructionTranslator.current_tx()`: the frame being compiled.
- a placeholder's `_dynamo_source` and `example_value`: which input it is, and what it was traced with.
- `GraphModule.compile_subgraph_reason`: why the graph ends where it does.
- `_LazyGraphModule`, `_param_name_to_source`, the `grapharg` and `unbacked_bindings` of `Node.meta`: copy a graph.
- `compiled_autograd`, `BackwardState`, `functionalize_rng_ops`: the cases that are left to stock.
- `torch._dynamo.disable` and its `_torchdynamo_disable`, `torch._dynamo.exc`, `is_fake`.
"""

import copy
from collections.abc import Container
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node, map_arg
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental._backward_state import BackwardState

from lazybwd.core.values import Value, Values

untraced = torch._dynamo.disable


def is_for_dynamo(error: Exception) -> bool:
    """Dynamo restarts or breaks the graph on some errors, and reports Inductor's own as it does for stock."""
    return isinstance(error, (TorchDynamoException, *exceptions_allowed_to_be_fallback))


def unwrap_disabled(compiled: Any) -> Any:
    """Dynamo disables itself around whatever a backend returns, so a second layer only costs time."""
    return compiled.__wrapped__ if getattr(compiled, "_torchdynamo_disable", False) else compiled


def why_stock_only(inputs: Values) -> str | None:
    if any(isinstance(value, BackwardState) for value in inputs):
        return "its hooks need compiled autograd"
    if functorch_config.functionalize_rng_ops:
        return "functionalize_rng_ops is on"
    return None


def compiled_autograd_takes_over() -> bool:
    """Compiled autograd traces the whole backward when it runs."""
    is_on = torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    return bool(is_on or compiled_autograd.in_compiled_autograd_region)


class BoxesTangents:
    """A Function's `boxed_grads_call`: on, unless compiled autograd is asking, which refuses it."""

    def __get__(self, *_: object) -> bool:
        return not compiled_autograd.compiled_autograd_enabled and not compiled_autograd.in_compiled_autograd_region


def current_output() -> Any:
    """What Dynamo has made of the frame being compiled, if it is Dynamo that calls."""
    try:
        return InstructionTranslator.current_tx().output
    except AttributeError:
        return None


def graph_break_of(module: GraphModule) -> str | None:
    """Why Dynamo ended the graph, unless the function simply returned."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if not (reason and reason.graph_break):
        return None
    title = reason.reason.strip().splitlines()[0]
    return "Dynamo could not trace what follows, nor resume after it" if title == "step_unsupported" else title


def outputs_of(module: GraphModule) -> Values:
    returned = module.graph.output_node().args[0]
    return returned if isinstance(returned, (tuple, list)) else ()


def fill_missing_outputs(module: GraphModule, device: torch.device) -> None:
    """Puts empty tensors for None, which AOTAutograd refuses among the outputs of a part from DDP's splitter."""
    graph, output = module.graph, module.graph.output_node()
    with graph.inserting_before(output):
        filled = [node or graph.call_function(torch.empty, (0,), {"device": device}) for node in outputs_of(module)]
    output.args = (tuple(filled),)
    module.recompile()


def traced_inputs(module: GraphModule, inputs: Values) -> list[Value]:
    """The inputs with their symbolic sizes. DDP's graph splitter passes fake tensors, and Dynamo real ones."""
    return [
        node.meta.get("example_value", value) if isinstance(value, torch.Tensor) and not is_fake(value) else value
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs)
    ]


def is_one_of_ddps_parts(inputs: Values) -> bool:
    """DDP's splitter hands one part's outputs to the next with no guard in between. It compiles with fake inputs."""
    return any(isinstance(value, torch.Tensor) and is_fake(value) for value in inputs)


def copy_for_later(module: GraphModule, only: Container[Node] | None = None, outputs: Any = None) -> GraphModule:
    """A copy that holds no real input and no symbol of Dynamo's ShapeEnv. Compiling a graph consumes it.

    If `only` is given, the copy has only those nodes, and returns `outputs`.
    """
    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        if node.op != "output" and (only is None or node in only):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(module.graph.output_node().args[0] if only is None else outputs, copies.__getitem__))
    for node, copied in copies.items():
        copied.meta = {key: value for key, value in node.meta.items() if key not in ("grapharg", "unbacked_bindings")}
        if hasattr(node, "_dynamo_source"):
            copied._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    result = _LazyGraphModule(module, graph)
    result.meta = copy.copy(module.meta)
    for name, child in module.named_children():
        setattr(result, name, child)
    if hasattr(module, "_param_name_to_source"):
        result._param_name_to_source = module._param_name_to_source
    return result


def originals_to_copies(module: GraphModule, copied: GraphModule, only: Container[Node] | None) -> dict[Node, Node]:
    """Pairs the nodes of `module` with those of `copied`, which `copy_for_later` has just returned."""
    return dict(zip((node for node in module.graph.nodes if only is None or node in only), copied.graph.nodes))


def keep_lstms_differentiable(module: GraphModule) -> None:
    """Has each LSTM's input require a gradient. On a CPU it would otherwise be traced to a kernel with no backward."""
    for owner in [child for child in module.modules() if isinstance(child, GraphModule)]:
        graph: Any = owner.graph
        for node in graph.find_nodes(op="call_function", target=torch.lstm):
            sequence, output = node.args[0].meta["example_value"], node.meta["example_value"][0]
            if sequence.is_cpu and output.requires_grad and not sequence.requires_grad:
                with graph.inserting_before(node):
                    detached = graph.call_method("detach", node.args[:1])
                    node.update_arg(0, graph.call_method("requires_grad_", (detached,)))
                owner.recompile()
