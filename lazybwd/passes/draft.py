"""What a variant's passes work on."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.fx.symbols import Bindings
from lazybwd.core.signature import ArgIndex, Signature
from lazybwd.graph.spec_graph import SpecGraph
from lazybwd.graph.specs import TensorSpec


@dataclass(frozen=True)
class Draft:
    """A variant's graph, which each pass rewrites in place, and all that the passes may know."""

    backward: SpecGraph
    signature: Signature
    leaves: Mapping[int, TensorSpec]
    """The leaf inputs, each by the position of its gradient among the graph's outputs."""
    num_args: int
    """How many arguments the plan's backward has. A new tensor input is numbered after those."""
    saved: Container[ArgIndex]
    inputs_by_arg: Mapping[int, int]
    """The arguments that share memory with an input of the region, each with that input."""
    sizes: Bindings
    strides: Mapping[ArgIndex, Sequence[int]]
    """`sizes` and `strides` are those of the first call, so they may only choose among rewrites that are all right."""


GraphPass = Callable[[Draft], None]
CompileGraph = Callable[[SpecGraph], Boxed]
