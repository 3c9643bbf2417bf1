"""Catches the graphs that are analysed for dead rows, and runs them with noise in all that is not needed."""

import contextlib
from unittest import mock

import torch
from torch.fx import map_arg

from lazybwd._torch.aot.joint import GATE, WHOLE
from lazybwd._torch.fx.symbols import evaluate
from lazybwd.backend import eager_backend
from lazybwd.graph.specs import SymbolTable, spec
from lazybwd.rows import backward, joint, program
from lazybwd.rows.analysis import formulas
from lazybwd.rows.analysis.layout import layout_of

aten = torch.ops.aten
STAND_INS = {GATE: lambda value, _: value, WHOLE: lambda value, _: value, aten.view.default: aten.reshape.default}


class Analysed:
    """A graph as it was before it was packed, with what the analysis says of it."""

    def __init__(self, liveness, needs, attributes):
        self.liveness, self.facts, self.needs, self.attributes = liveness, liveness.facts, needs, attributes
        self.calls = {node: (node.args, node.kwargs) for node in self.facts.graph.nodes}
        self.inputs = {node: spec(node) for node in self.calls if node.op == "placeholder"}
        # Attention's backward relies on sums that fit whatever its forward has read.
        sums = {node for node, kernel in liveness.kernels.attention.items() if node.args[1] and not kernel.is_backward}
        self.spared = liveness.never_packed | sums

    def run(self, inputs, change=lambda node, value: value):
        values = {}
        with torch.random.fork_rng([]), torch.no_grad():
            for node, arguments in self.calls.items():
                args, kwargs = map_arg(arguments, values.get)
                if node.op == "output":
                    return values, [each for each in args[0] if isinstance(each, torch.Tensor)]
                if node.op == "call_function":
                    value = STAND_INS.get(node.target, node.target)(*args, **kwargs)
                else:
                    value = inputs[node] if node.op == "placeholder" else self.attributes[node.target]
                values[node] = change(node, value)

    def elements(self, sets, values, sizes):
        """For each value whose set is not all of it, that set as a mask."""
        shapes = {node: self.facts.shape(node) for node in self.calls if sets[node] != formulas.EVERY}
        blocks = {node: formulas.whole(sets[node], shape) for node, shape in shapes.items() if shape is not None}
        blocks = {node: block for node, block in blocks.items() if block}
        written = program.program_for(list(blocks.values()))
        facts = [values[self.facts.tested[number]] for number in written.facts]
        masks = program.run(written.text, facts, [int(evaluate(size, sizes)) for size in written.sizes], "cpu")
        return {node: mask.view(values[node].shape) for node, mask in zip(blocks, masks)}

    def check(self, inputs, sizes):
        """Returns how many elements of the matmuls' results were dead."""
        clean, expected = self.run(inputs)
        needed, nonzero = (self.elements(sets, clean, sizes) for sets in (self.needs, self.liveness.nonzero))
        generator = torch.Generator().manual_seed(0)
        for node, mask in nonzero.items():
            # A softmax of nothing but minus infinity is NaN, until a safe one replaces that.
            assert not clean[node][~mask].nan_to_num(0).any(), f"{node.format_node()} is not zero"

        def with_noise(node, value):
            if node not in needed or node in self.spared:
                return value
            noise = (3 * torch.randn(value.shape, generator=generator)).to(value.dtype)
            if value.dtype is torch.int64:  # It may be an index or a divisor.
                noise.fill_(1)
            noise *= nonzero.get(node, True)  # Zeros that follow from the masks stay zeros in a packed graph too.
            return torch.empty_like(value).copy_(value.where(needed[node], noise))

        found = self.run(inputs, with_noise)[1]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg="Noise in dead elements matters: {}".format)
        matmuls = [node for node in self.calls if node.target in (aten.mm.default, aten.addmm.default)]
        return sum(int((~masks[node]).sum()) for masks in (needed, nonzero) for node in matmuls if node in masks)


class Checker:
    """Checks the joint graph at each forward of `backend`, and the backward graph at each backward."""

    def __init__(self):
        self.dead_in_joint_graphs = self.dead_in_backward_graphs = 0
        self._latest, self._attributes, self._backwards = None, {}, {}

    def backend(self, module, examples):
        compiled, analysed = eager_backend(module, examples), self._latest
        primals = [node for node in analysed.inputs if node not in analysed.facts.tangents]
        symbols = SymbolTable([analysed.inputs[node] for node in primals])

        def run(*values):
            sizes, inputs = symbols.bind(symbols.read(values)), dict(zip(primals, values, strict=True))
            for node in analysed.facts.tangents:
                traced = analysed.inputs[node]
                shape = [int(evaluate(size, sizes)) for size in traced.size]
                inputs[node] = torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=traced.dtype)
            self.dead_in_joint_graphs += analysed.check(inputs, sizes)
            return compiled(*values)

        return run

    @contextlib.contextmanager
    def watching(self):
        analyse_joint, analyse, find = joint._analysed, backward.BackwardRows._analyse, backward.BackwardRows.find

        def on_joint(graph, symbols):
            self._attributes = graph.attributes
            return analyse_joint(graph, symbols)

        def on_backward(rows, graph, *arguments):
            self._attributes = graph.attributes
            watch = analyse(rows, graph, *arguments)
            self._backwards[rows] = self._latest
            return watch

        def on_layout(liveness):
            layout = layout_of(liveness)
            self._latest = Analysed(liveness, layout.needs, self._attributes)
            return layout

        def on_find(rows, ctx, forward, scope, tangents):
            found = find(rows, ctx, forward, scope, tangents)
            if rows in self._backwards:
                self._check_backward(self._backwards[rows], ctx, forward, tangents)
            return found

        with (
            mock.patch.object(joint, "_analysed", on_joint),
            mock.patch.object(joint, "layout_of", on_layout),
            mock.patch.object(backward, "layout_of", on_layout),
            mock.patch.object(backward.BackwardRows, "_analyse", on_backward),
            mock.patch.object(backward.BackwardRows, "find", on_find),
        ):
            yield

    def _check_backward(self, analysed, ctx, forward, tangents):
        args, places = forward.dispatcher.plan.args, {node: node.meta["arg"] for node in analysed.inputs}
        reads, sizes = (
            [place for place in places.values() if place is not None],
            args.symbols.bind(forward.metadata.symbols),
        )
        values = dict(zip(args.scalars, forward.metadata.scalars)) | dict(zip(args.tangents, tangents))
        values |= zip((place for place in reads if place in args.saved), forward.peek_at(ctx, args.saved_among(reads)))
        inputs = {node: sizes[spec(node).expr] if place is None else values[place] for node, place in places.items()}
        self.dead_in_backward_graphs += analysed.check(inputs, sizes)
