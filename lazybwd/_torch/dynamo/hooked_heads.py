"""Has Dynamo compile a wide `nn.Linear` whose call breaks the graph, as the hooks of an FSDP unit do.

Dynamo skips the frame of `nn.Linear.forward` for a subclass, such as FSDP makes. The layer would run in eager, and its
logits would be whole. For that one call, it gets a `forward` that does the same, and that Dynamo does compile.

Private APIs:
- `OutputGraph.compile_subgraph`, a translator's `stack` and `current_instruction`: the call that runs in eager.
- `VariableTracker.peek_value`, `is_realized`, `unwrap`: the object that is called.
- `VariableTracker.reconstruct`, `PyCodegen`, `create_call_function`: the code that loads what is called.
- `Module._call_impl`: what `module.compile()` compiles.
- `skip_code`: a frame that Dynamo does not compile, though it compiles those below it.
"""

import contextlib
import functools
import types
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.misc import NullVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

_CLASSES_PER_FEATURE = 4
"""A layer that widens by no more than this is part of an MLP."""


def compiled_after_a_break() -> contextlib.AbstractContextManager[object]:
    stocks = OutputGraph.compile_subgraph

    @functools.wraps(stocks)
    def compile_subgraph(output: OutputGraph, tx: Any, *args: Any, **kwargs: Any) -> Any:
        taken = range(len(tx.stack) - kwargs.get("stack_pops", 0), len(tx.stack))
        callee = next((place for place in taken if not issubclass(type(tx.stack[place]), NullVariable)), None)
        is_a_call = tx.current_instruction.opname.startswith("CALL")
        if is_a_call and callee is not None and _head_of(_value_of(tx.stack[callee])):
            tx.stack[callee] = _CallOfAHead(tx.stack[callee])
        return stocks(output, tx, *args, **kwargs)

    return mock.patch.object(OutputGraph, "compile_subgraph", compile_subgraph)


def _value_of(callee: Any) -> object:
    """Dynamo may not have looked at it yet, as after an earlier break on the same line."""
    if not callee.is_realized():
        return callee.peek_value()
    return callee.unwrap().value if issubclass(type(callee.unwrap()), UserDefinedObjectVariable) else None


class _CallOfAHead(VariableTracker):
    def __init__(self, callee: VariableTracker) -> None:
        super().__init__()
        self.callee = callee

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, call_of.__name__))
        codegen(self.callee)
        codegen.extend_output(create_call_function(1, False))


def _head_of(callee: Any) -> nn.Linear | None:
    is_compiled_in_place = type(callee) is types.MethodType and callee.__func__ is nn.Module._call_impl
    module = callee.__self__ if is_compiled_in_place else callee
    is_pytorchs = getattr(type(module), "forward", None) is nn.Linear.forward and "forward" not in vars(module)
    return module if is_pytorchs and module.out_features > _CLASSES_PER_FEATURE * module.in_features else None


def call_of(callee: Any) -> Any:
    return functools.partial(_call, callee, head) if (head := _head_of(callee)) else callee


def _call(callee: Any, head: nn.Linear, /, *args: Any, **kwargs: Any) -> Any:
    vars(head)["forward"] = functools.partial(forward, head)
    try:
        return callee(*args, **kwargs)
    finally:
        vars(head).pop("forward", None)


def forward(head: Any, input: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(input, head.weight, head.bias)


for _function in (_head_of, call_of, _call):
    skip_code(_function.__code__)
