"""Draws chains of operators on two models' logits, with reads and writes between them, and runs them beside eager.

A chain is a list of Python statements, cut into parts. Each part runs in eager or is compiled, and the first one has
the models. A statement is kept only if eager can run the chain with it. To draw something new, add it to a table.
"""

import random
import re
import traceback
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import assert_same, eager
from support.haste import reset_compiler
from support.reads import READS
from support.thresholds import HEAD_THRESHOLDS, patched
from torch import nn

import lazybwd

FIRST_CHAIN_SEED = 2_000_000
BATCH, LENGTH, WIDTH, CLASSES, STEPS = 4, 6, 4, 41, 4
"""No other dimension has the size of the classes."""

HEADS = ["head(h)", "head(h)", "h @ head.weight.T", "head(h) + up(h[..., :2]) * 2", "(head(h) / 2).tanh() * 3"]
KEEPING_ROWS = [
    *("{z} / 0.7", "1 - {z}", "{z} * {number}", "{z} / {trained}"),
    *("{z} + {classes}", "{z} * {column}", "{z} - {dense}"),
    *("{z}.log_softmax({d})", "F.log_softmax({z}, dim={d})", "F.softmax({z}, dim={d})"),
    *("{z}.tanh()", "{z}.sigmoid().log()"),
    *("{z} ** 2", "{z}.clamp(-0.3, 0.4)"),
    *("{z}.masked_fill({classes} > 1, -9.0)", "torch.where({column} > 0, {z}, {w})"),
    *("{z} + {w}", "{z} * {w}", "F.kl_div({z}, {w}.softmax({d}), reduction='none')", "{z} - {z}.logsumexp({d}, True)"),
    *("torch.stack([{z}, {w} * 2]).logsumexp(0)", "{z}.clone()", "{z}.contiguous()", "{z}.detach()", "{z}.data"),
    *("{z}[1:]", "{z}[:, :-1]", "{z}[-1]", "{z}[None]", "{z}.transpose(0, -1)", "{z}.mT", "{z}.flatten(0, 1)"),
    *("{z}.reshape(-1, {z}.shape[-1])", "{z}.chunk(2)[1]", "{z}.unbind(1)[0]", "{z}[torch.tensor([1, 0, 1])]"),
    *("{z}[{column}.squeeze({d}) > 0]", "{z}.mul_(2)", "{z}.add_({classes})", "{z}.masked_fill_({column} > 1, 0.5)"),
    *("{z} + {classes}; {classes}.neg_()", "{z} - {column}; {column}.zero_()", "{z}.data / {number}; {number}.mul_(2)"),
]
MIXING_ROWS = ["{z}.cumsum({d})", "{z}.softmax(0)", "{z}.flip(0)", "F.dropout({z}, 0.0)"]
REDUCING = [
    *("{z}.logsumexp({d})", "{z}.sum({d}, keepdim=True)", "{z}.mean()"),
    *("{z}.sum()", "{z}.mean((0, {d}))", "{z}.mean(0)"),
    *("{z}.amax({d})", "{z}.min({d}).values", "{z}.argmax({d}) * 0.1", "{z}.topk(2, {d}).values"),
    *("{z}.gather({d}, {index})", "{z}.log_softmax({d}).gather({d}, {index}).squeeze({d}) * ({labels} % 3 > 0)"),
    "F.cross_entropy({z}.movedim({d}, 1), {labels})",
    "F.cross_entropy({z}.movedim({d}, 1), {labels}, ignore_index=1, reduction='none', label_smoothing=0.1)",
    "F.cross_entropy({z}.movedim({d}, -1).reshape(-1, CLASSES), {labels}.flatten(), {classes}.flatten().abs())",
    "F.cross_entropy({z}.movedim({d}, 1), {w}.softmax({d}).movedim({d}, 1))",
    *("F.nll_loss({z}.movedim({d}, 1), {labels}, reduction='sum')", "F.mse_loss({z}, {w})"),
    "F.kl_div({z}.log_softmax({d}), {w}.log_softmax({d}), reduction='batchmean', log_target=True)",
]
IN_EAGER = [
    *("seen.append(READS[{read!r}]({z}).detach().clone())",) * 3,
    *("{z}[..., 0] = 0.25", "{z}.detach().mul_(1.5)", "{z}[1:].mul_(2)", "{operand}.detach().neg_()"),
    *("teacher.weight.detach().mul_(0.5)", "head.bias.data.add_(0.3)", "{z}.retain_grad(); retained.append({z})"),
    "{z}.register_hook(lambda gradient: gradient * 2)",
    "{z}.register_hook(lambda gradient: seen.append(gradient + 0))",
    "with torch.no_grad(): seen.append(({z} * 2).logsumexp({d}))",
]
BACKWARDS = [
    *("loss.backward()",) * 4,
    "loss.backward(retain_graph=True); (loss * 2).backward()",
    "seen.append(torch.autograd.grad(loss, [head.weight, trained], allow_unused=True))",
    "seen.append(torch.autograd.grad(loss, [{z}, body.bias], allow_unused=True))",
    "torch.autograd.grad(loss, body.weight, create_graph=True)[0].square().sum().backward()",
]
_SMALL_HEADS = HEAD_THRESHOLDS | {"lazybwd.logits.chunked.chunks._CPU_ROWS": (7, 7)}
_NAME = re.compile(r"\b[zro]\d+\b")


class Chain(NamedTuple):
    seed: int
    parts: list
    """Each has whether it is compiled, and its statements."""
    operands: dict
    """By name: a kind and a shape."""
    ending: list

    def __str__(self):
        parts = ["\n".join(["# compiled" if compiled else "# in eager", *lines]) for compiled, lines in self.parts]
        return "\n".join([f"# Seed {self.seed}: {self.operands}", *parts, *self.ending])


def _operand(kind, shape):
    return torch.randint(CLASSES, shape) if kind == "labels" else torch.randn(shape, dtype=torch.float64)


def _function(lines, later, known, scope):
    """It takes the variables that it uses, and returns the new ones that later statements use."""
    names = dict.fromkeys(_NAME.findall("\n".join(lines)))
    inputs = [name for name in names if name in known]
    outputs = [name for name in names if name not in known and name in later]
    body = "\n".join(f"    {line}" for line in (*lines, f"return [{', '.join(outputs)}]"))
    exec(f"def part({', '.join(inputs)}):\n{body}", scope)
    return scope.pop("part"), inputs, outputs


def run(chain, compile, steps=STEPS):
    """All that each step shows, and the last step's variables."""
    torch.manual_seed(chain.seed)
    sizes = {"body": (WIDTH, WIDTH), "head": (WIDTH, CLASSES), "teacher": (WIDTH, CLASSES), "up": (2, CLASSES)}
    layers = nn.ModuleDict({name: nn.Linear(*size, bias=name != "up") for name, size in sizes.items()}).double()
    trained = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    scope = {"torch": torch, "F": F, "READS": READS, "CLASSES": CLASSES, "trained": trained, **layers}
    known, parts, found = {"o0", *chain.operands}, [], []
    for number, (is_compiled, lines) in enumerate(chain.parts):
        later = _NAME.findall(str([chain.parts[number + 1 :], chain.ending]))
        function, inputs, outputs = _function(lines, later, known, scope)
        parts.append((compile(function) if is_compiled else function, inputs, outputs))
        known |= {*outputs}
    for _ in range(steps):
        layers.zero_grad()
        trained.grad, scope["seen"], scope["retained"] = None, [], []
        values = {
            name: _operand(*spec) for name, spec in {"o0": ("", (BATCH, LENGTH, WIDTH)), **chain.operands}.items()
        }
        for function, inputs, outputs in parts:
            values |= zip(outputs, function(*map(values.get, inputs)))
        exec("\n".join(chain.ending), scope, values)
        gradients = [each.grad for each in (*layers.parameters(), trained, *scope["retained"])]
        found.append([scope["seen"], [each if each is None else each.clone() for each in gradients]])
    return found, values


class _Drawer:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        models = ["h = body(o0).tanh()", f"z1 = {rng.choice(HEADS)}"]
        models += [rng.choice(["with torch.no_grad(): z2 = teacher(h)", "z2 = teacher(h)"])]
        self.chain, self.count, self.shapes = Chain(seed, [(True, models)], {}, []), 2, {}
        self.shapes["z1"] = self.shapes["z2"] = (BATCH, LENGTH, CLASSES)
        self.results = []

    def filled(self, template, operands):
        rng = self.rng
        z = rng.choice(list(self.shapes)[-3:] if rng.random() < 0.7 else list(self.shapes))
        shape = self.shapes[z]
        dim = shape.index(CLASSES)
        column, rows = (*shape[:dim], 1, *shape[dim + 1 :]), (*shape[:dim], *shape[dim + 1 :])
        specs = {"number": ("", ()), "classes": ("", (CLASSES, *[1] * (len(shape) - dim - 1))), "dense": ("", shape)}
        specs |= {"column": ("", column), "labels": ("labels", rows), "index": ("labels", column)}
        names = {
            "operand": rng.choice(["o0", *operands]),
            "read": rng.choice([name for name in READS if "compiled" not in name]),
        }
        for key in (key for key in specs if f"{{{key}}}" in template):
            names[key] = f"o{len(operands) + 1}"
            operands[names[key]] = specs[key]
        w = rng.choice([name for name, its in self.shapes.items() if its == shape])
        return template.format(z=z, w=w, d=rng.choice([dim, dim - len(shape)]), trained="trained", **names)

    def ending(self, results, backward="loss.backward()"):
        terms = " + ".join(
            f"({name} if not {name}.dim() else {name}.sin().sum()) * {n + 1}" for n, name in enumerate(results)
        )
        return [f"loss = {terms or 'z1.sum()'}", "seen.append(loss.detach())", backward]

    def works(self, chain):
        """The variables, if eager gives finite results."""
        # Eager's own logits are a view, and so a write would leave their `retain_grad` with the values before it.
        if "retain_grad" in str(chain) and re.search(r"z\d+\S*(\.\w+_\(|, 0\] =)", str(chain)):
            return None
        # As the limits say, a hook outside the region may run although it leads to no gradient that is asked for.
        if "seen.append(gradient" in str(chain) and "autograd.grad" in str(chain):
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                found, values = run(chain, eager, STEPS if "> 0]" in str(chain) else 2)  # A mask changes shapes.
            assert_same(found, found)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return None
        return values

    def add(self, table):
        chain, operands, self.count = self.chain, dict(self.chain.operands), self.count + 1
        name = "" if table is IN_EAGER else f"{'r' if table is REDUCING else 'z'}{self.count}"
        line = self.filled(f"{name} = " * bool(name) + self.rng.choice(table), operands)
        results = self.results + [name] * (table is REDUCING)
        *parts, (is_compiled, lines) = chain.parts
        tried = Chain(chain.seed, [*parts, (is_compiled, [*lines, line])], operands, [*self.ending(results), name])
        if (values := self.works(tried)) is None or (name.startswith("z") and values[name].shape.count(CLASSES) != 1):
            return
        self.chain, self.results = tried, results
        self.shapes |= {name: tuple(values[name].shape)} if name.startswith("z") else {}

    def draw(self):
        rng = self.rng
        for number in range(rng.choice([2, 2, 3, 4])):
            if number:
                self.chain.parts.append((rng.random() < (0.6 if number > 1 else 0.2), []))
            events = 0 if self.chain.parts[-1][0] else 3
            for _ in range(rng.choice([0, 0, 2, 4] if not number else [2, 4, 6])):
                self.add(rng.choices([KEEPING_ROWS, REDUCING, MIXING_ROWS, IN_EAGER], [10, 6, 0.3, events])[0])
        for _ in range(20):
            if not self.results:
                self.add(REDUCING)
        ending = self.ending(self.results, self.filled(rng.choice(BACKWARDS), {}))
        ending += [self.filled("head.weight.data.mul_(0.9); seen.append({z}.detach() + 0)", {})] * (rng.random() < 0.3)
        plain = self.chain._replace(ending=self.ending(self.results))
        return chain if self.works(chain := plain._replace(ending=ending)) is not None else plain


def draw_chain(seed):
    return _Drawer(seed).draw()


class Outcome(NamedTuple):
    chain: Chain
    failure: str
    is_refused: bool
    stats: dict


def _stock_fails(chain):
    reset_compiler()
    try:
        run(chain, lambda part: torch.compile(part, backend="aot_eager"))
    except RuntimeError:
        return True
    return False


def check_chain(seed, backend):
    """lazybwd may raise an error that names it, or one where stock does. A wrong value or a fallback is a failure."""
    chain = draw_chain(seed)
    reset_compiler()
    with patched(_SMALL_HEADS), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "lazybwd.*(chunks|stock compiles)", lazybwd.FallbackWarning)
        expected, _ = run(chain, eager)
        try:
            assert_same(run(chain, lambda part: torch.compile(part, backend=backend))[0], expected, 1e-7)
        except Exception as error:
            failure, is_named = traceback.format_exc(limit=-8), type(error) is RuntimeError and "lazybwd" in str(error)
            stats, is_refused = lazybwd.stats(), isinstance(error, RuntimeError) and (is_named or _stock_fails(chain))
            return Outcome(chain, "" if is_refused else failure, is_refused, stats)
    return Outcome(chain, "", False, lazybwd.stats())
