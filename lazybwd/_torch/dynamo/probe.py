"""What each node of Dynamo's graph does, found by running it on fake tensors. Its name would not tell: `batch_norm`
writes to its arguments, `dropout` draws numbers or not, and `reshape` may copy.

Private APIs:
- `TorchDispatchMode`, `OpOverload._schema`, `Tensor._version`: the operators behind a node, and what they write to.
- a node's `example_value`, `SymNode.hint`, `UntypedStorage._cdata`: its result as Dynamo traced it, and its memory.
- `_enter_autocast`, `_exit_autocast`, `_set_grad_enabled`: how a graph changes the thread's state.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from lazybwd._torch.dynamo import as_eager
from lazybwd._torch.eager import engine, subclasses, thread_state
from lazybwd._torch.fx import operators
from lazybwd._torch.fx.callees import callee, home_of, name_in_pytorch, pytorch_name
from lazybwd._torch.fx.shapes import SYMBOLIC, FreshShapes, TensorSpec, evaluate, expression, spec_of, symbols_in
from lazybwd.core.signature import Autocast

_HARMLESS = ("_log_api_usage_once", "_check", "_assert", "sym_constrain", "_sdpa_kernel", "_backend_from_string")
"""Calls without a tensor that change no value."""
_CHANGES_HISTORY = ("requires_grad_", "detach_")
_STREAMS = ("torch.ops.streams", "torch._dynamo.variables.streams")


class CannotProbe(Exception):
    """The message says why."""


@dataclass
class Facts:
    """Memory is named by a number. Bytes and FLOPs are those of the call that was probed."""

    grad_enabled: bool
    autocast: Autocast
    reads: set[int] = field(default_factory=set)
    """The memory of its arguments."""
    writes: set[int] = field(default_factory=set)
    results: dict[int, int] = field(default_factory=dict)
    """The memory of its results, each with its bytes."""
    identity: int | None = None
    """If its result is one tensor: the `id` of that."""
    flops: int = 0
    must_run: str | None = None
    """Why it has to run in the forward."""
    size: Any = None
    """If it is a size, or a tuple of them: that, in the region's symbols."""

    @property
    def is_tensor(self) -> bool:
        return self.identity is not None


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    """For a message. What it calls is told by `pytorch_name`."""
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _is_plain(first) and _is_plain(second) and first.untyped_storage()._cdata == second.untyped_storage()._cdata


def times_written(example: torch.Tensor) -> int:
    """By the whole graph, through any view of it."""
    return engine.version(example)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def rough_bytes(node: Node) -> float:
    """Of its results, without a probe. A dynamic size may grow to anything."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors_in(example(node))]
    return sum(size if isinstance(size, int) else float("inf") for size in sizes)


def plain_spec(node: Node) -> TensorSpec | None:
    value: Any = example(node)
    return spec_of(value) if isinstance(value, torch.Tensor) and _is_plain(value) else None  # type: ignore[return-value]


def has_history(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) and example(node).grad_fn is not None


def passes_no_gradient(node: Node) -> bool:
    tensors = tensors_in(example(node))
    return bool(tensors) and not any(tensor.requires_grad for tensor in tensors)


def probe(module: GraphModule, inputs: Sequence[Any], symbols: Mapping[Any, int], start: Facts) -> dict[Node, Facts]:
    """`start` has the thread's state when the graph begins. May raise CannotProbe."""
    shapes, placeholders = FreshShapes([]), module.graph.find_nodes(op="placeholder")
    if not all(map(subclasses.is_described_by_strides, tensors_in(list(inputs)))):
        raise CannotProbe("the region takes a tensor subclass or a sparse tensor")
    with thread_state.put_aside(), shapes.fake_mode, enable_python_dispatcher():
        fakes = [shapes.example(spec_of(each), {}) if isinstance(each, torch.Tensor) else each for each in inputs]  # type: ignore[arg-type]
        prober = _Prober(module, symbols, start)
        for node, fake in zip(placeholders, fakes):
            if isinstance(fake, torch.Tensor):
                prober.share_memory(fake, example(node))
        prober.run(*fakes)
    return prober.facts


def _is_plain(tensor: torch.Tensor) -> bool:
    is_strided = type(tensor) is FakeTensor and subclasses.is_described_by_strides(tensor) and not tensor.is_nested
    return is_strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class _Prober(as_eager.AsEager):
    def __init__(self, module: GraphModule, symbols: Mapping[Any, int], start: Facts) -> None:
        super().__init__(module, keep_values=True)  # So no two storages or tensors have one address.
        self.facts: dict[Node, Facts] = {}
        self._symbols, self._grad_enabled, self._autocast = symbols, start.grad_enabled, start.autocast
        self._traced_memory: dict[int, int] = {}
        self._chooses_attention = False

    def share_memory(self, fake: torch.Tensor, traced: Any) -> None:
        """Inputs that shared their memory when Dynamo traced them get one number."""
        if isinstance(traced, torch.Tensor) and _is_plain(traced):
            self._traced_memory[fake.untyped_storage()._cdata] = traced.untyped_storage()._cdata

    def memory(self, value: Any) -> dict[int, int]:
        storages = [tensor.untyped_storage() for tensor in tensors_in(value) if _is_plain(tensor)]
        sizes = {self._traced_memory.get(each._cdata, each._cdata): each.nbytes() for each in storages}
        return {number: size if isinstance(size, int) else 0 for number, size in sizes.items()}

    def run_node(self, node: Node) -> Any:
        facts = self.facts[node] = Facts(self._grad_enabled, self._autocast)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target in (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast):
            facts.must_run = "changes the thread's state"
            return self._switch(node.target, *args)
        if node.op in ("placeholder", "get_attr", "output"):
            result = super().run_node(node)
            if node.op == "placeholder" and isinstance(result, int):
                self._is_known_scalar(node, facts)
        elif self._is_known_scalar(node, facts):
            return example(node).node.hint if facts.size is None else evaluate(facts.size, self._symbols)
        else:
            result = self._call(node, facts, tensors_in((args, kwargs)), tree_leaves((args, kwargs)))
        facts.results, facts.identity = self.memory(result), id(result) if isinstance(result, torch.Tensor) else None
        return result

    def _switch(self, target: Any, *args: Any) -> Any:
        before = self._autocast
        if target is torch._C._set_grad_enabled:
            self._grad_enabled = args[0]
        elif target is torch.amp._exit_autocast:
            self._autocast = args[0][0]
        else:
            device, dtype, enabled = args[:3]
            state = {name: each for name, each in before if name != device}
            dtype = dtype or dict(before).get(device) or torch.get_autocast_dtype(device)
            self._autocast = tuple((state | ({device: dtype} if enabled else {})).items())
        return [before]

    def _is_known_scalar(self, node: Node, facts: Facts) -> bool:
        """A size, or a float that Dynamo passes as a tensor."""
        value = example(node)
        if isinstance(value, (torch.SymInt, torch.SymBool)) and symbols_in([expression(value)]) <= self._symbols.keys():
            facts.size = expression(value)
        return facts.size is not None or (isinstance(value, torch.SymFloat) and value.node.hint is not None)

    def _is_an_object(self, node: Node) -> bool:
        return node.op == "placeholder" and not self.facts[node].is_tensor and self.facts[node].size is None

    def _call(self, node: Node, facts: Facts, tensors: list[torch.Tensor], arguments: list[Any]) -> Any:
        name, home = pytorch_name(node), home_of(callee(node))
        is_a_switch = not tensors and example(node) is None and not name.startswith(_HARMLESS)
        if home.startswith(("torch._functorch", "torch._C._functorch")):
            raise CannotProbe("the region has a torch.func transform")
        if is_a_switch or _works_on_streams(node, home, arguments) or node.op == "call_module":
            raise CannotProbe(f"the region calls {name_of(node)}")
        if name == "_sdpa_kernel":
            facts.must_run, self._chooses_attention = "changes the thread's state", True
            return None
        if self._chooses_attention and "attention" in name:
            facts.must_run = "is attention with a chosen kernel"
        versions = [tensor._version for tensor in tensors]
        with thread_state.autocast_set_to(facts.autocast, cached=False), _Observer(facts) as observer:
            result = super().run_node(node)
        facts.reads = set(self.memory(tensors))
        changed = [tensor for tensor, version in zip(tensors, versions) if tensor._version != version]
        facts.writes = set(self.memory([changed, observer.written, tensors[:1] * (name in _CHANGES_HISTORY)]))
        sizes = [*arguments, *tree_leaves(result)]
        if not all(map(_is_plain, [*tensors, *tensors_in(result)])):
            facts.must_run = "works on a tensor subclass or a sparse tensor"
        elif has_free_unbacked_symbols([each for each in sizes if isinstance(each, (torch.Tensor, *SYMBOLIC))]):
            facts.must_run = "has a size that depends on data"
        elif any(map(self._is_an_object, node.all_input_nodes)):
            facts.must_run = "takes a Python object"
        elif name in _CHANGES_HISTORY or _has_own_backward(node, self.module):
            facts.must_run = "is a custom Function, or changes a tensor's history"
        elif result is None and not facts.writes:
            facts.must_run = facts.must_run or "is a check or an effect"
        elif isinstance(example(node), torch.Size):
            sizes = list(map(expression, example(node)))
            facts.size = tuple(sizes) if symbols_in(sizes) <= self._symbols.keys() else None
        return result


def _works_on_streams(node: Node, home: str, arguments: list[Any]) -> bool:
    values = [*arguments, example(node), *map(example, node.all_input_nodes)]
    return home in _STREAMS or any(isinstance(each, (torch.Stream, torch.Event)) for each in values)


def _has_own_backward(node: Node, module: torch.nn.Module) -> bool:
    """Or is any other operator with subgraphs, except one that only wraps them."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target not in as_eager.WRAPPERS:
        return True
    children = [operator.attrgetter(each.target)(module) for each in node.all_input_nodes if each.op == "get_attr"]  # type: ignore[arg-type]
    graphs = [child for child in children if isinstance(child, GraphModule)]
    return any(_has_own_backward(inner, graph) for graph in graphs for inner in graph.graph.nodes)


class _Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self._facts, self.written = facts, list[Any]()

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts, name = kwargs or {}, self._facts, name_in_pytorch(target)
        if getattr(target, "namespace", None) in operators.COLLECTIVE_NAMESPACES:
            raise CannotProbe("the region has collectives, on which the ranks must agree")
        result = target(*args, **kwargs)
        if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims", "prim"):
            facts.must_run = "is a custom operator"
        if not isinstance(target, OpOverload):
            self.written += [args, kwargs] if name == "triton_kernel_wrapper_mutation" else []
            return result
        formals = target._schema.arguments
        given = (
            {each.name: each.default_value for each in formals} | dict(zip([f.name for f in formals], args)) | kwargs
        )
        self.written += [given[each.name] for each in formals if each.alias_info and each.alias_info.is_write]
        if given.get("training") or given.get("use_input_stats"):  # Some of the norms do not declare it.
            self.written += [given.get("running_mean"), given.get("running_var")]
        if torch.Tag.nondeterministic_seeded in target.tags and given.get("dropout_p") != 0:
            facts.must_run = "draws random numbers"
        elif name.startswith("as_strided"):
            facts.must_run = "addresses memory itself"
        elif "assert" in name or not (target._schema.returns or target._schema.is_mutable):
            facts.must_run = "is a check or an effect"
        if formula := flop_registry.get(target.overloadpacket):
            flops = formula(*args, **kwargs, out_val=result)
            facts.flops += flops if isinstance(flops, int) else 0
        return result
