"""Turns outputs into the logits and the cross-entropies of linear layers, and layers into the user's own operators.

Each has a generator of its own, so the seeds that get neither draw the same programs with and without them.
"""

import contextlib
import math
import random
import re
from dataclasses import replace

from fuzz_head_losses import AFTER_THE_LOSS, HEAD_LOSSES, LOGITS_FORMS, RETURNED_FORMS, USERS_LOSSES
from fuzz_layers import HEADS, USERS_LAYERS, USERS_LINEARS
from fuzz_models import Node
from support.thresholds import patched


def with_users_operators(seed, architecture):
    """One program in four has one of its layers replaced."""
    rng, nodes = random.Random(f"operators {seed}"), list(architecture.nodes)
    if rng.random() < 0.25:
        place = rng.randrange(len(nodes))
        nodes[place] = replace(nodes[place], kind=rng.choice(list(USERS_LAYERS)))
    return replace(architecture, nodes=tuple(nodes))


def with_heads(seed, architecture, towers):
    """Three programs in ten get a head, and half of those get more. Many return their logits too."""
    rng, variety = random.Random(f"heads {seed}"), random.Random(f"more heads {seed}")
    if rng.random() >= 0.3:
        return architecture
    places = [output for tower in towers for output in tower]
    place, loss, returned = rng.choice(places), rng.choice(list(HEAD_LOSSES)), rng.random() < 0.7
    kind, count = rng.choice(["linear", "tied_logits"]), variety.choice([1, 1, 1, 2, 2, 3])
    if count > 1 and variety.random() < 0.5:  # Such heads take their chunks again in the backward.
        loss, returned = "every_token_loss", False
    hidden = {each: re.match(r"h\d+", architecture.outputs[each])[0] for each in places}
    nodes, outputs, heads, terms = list(architecture.nodes), list(architecture.outputs), [], {}
    for number in range(count):
        if number:
            place = variety.choice([each for each in places if each not in terms] or places)
            kind = variety.choice(["linear", "tied_logits"])
            loss = loss if variety.random() < 0.7 else variety.choice(list(HEAD_LOSSES))
        its_kind = variety.choice(list(USERS_LINEARS)) if variety.random() < 0.15 else kind
        its_loss = variety.choice(list(USERS_LOSSES)) if variety.random() < 0.15 else loss
        labels, logits = number * (variety.random() < 0.25), f"h{len(nodes)}"
        nodes.append(Node(its_kind, hidden[place]))
        heads.append((its_loss, labels))
        terms.setdefault(place, []).append(f"{its_loss}(labels{labels}, {logits})")
        outputs[place] = " - 2 * ".join(terms[place])
        outputs += [logits] * returned
    return replace(architecture, nodes=tuple(nodes), outputs=tuple(outputs), heads=tuple(heads))


def with_logits(seed, architecture, towers):
    """Half of the programs without a head get one that returns its logits. Seven in ten of those have a loss."""
    rng = random.Random(f"logits {seed}")
    if architecture.heads or rng.random() < 0.5:
        return architecture
    outputs, place = list(architecture.outputs), rng.choice([output for tower in towers for output in tower])
    hidden, product = re.match(r"h\d+", outputs[place])[0], f"h{len(architecture.nodes)}"
    if len(towers) == 1 and rng.random() < 0.2:  # The loop can write to a batch, or to a hidden state that it gets.
        hidden = "x0"
    elif hidden not in outputs[:place] + outputs[place + 1 :] and rng.random() < 0.3:
        outputs.append(hidden)
    ending, heads = [f"shared = {rng.choice(LOGITS_FORMS).format(product)}"], ()
    (forms,) = rng.choices([["{}"], RETURNED_FORMS, [form for form in LOGITS_FORMS if "_" not in form]], [2, 1, 1])
    returned = rng.choice(forms)
    ending.append(f"logits = {returned.format('shared')}")
    if rng.random() < 0.7:
        heads, outputs[place] = ((rng.choice(list(HEAD_LOSSES)), 0),), "loss"
        ending += ["rows = shared.flatten(0, -2)", f"loss = {heads[0][0]}(labels_for(rows, 0), rows)"]
        ending += [line.format(hidden) for line in rng.sample(AFTER_THE_LOSS, rng.choice([0, 0, 1, 2]))]
    nodes = (*architecture.nodes, Node(rng.choice(["linear", *HEADS]), hidden))
    return replace(architecture, nodes=nodes, outputs=(*outputs, "logits"), heads=heads, ending=tuple(ending))


@contextlib.contextmanager
def heads_of_any_size(program):
    """Lowers the thresholds, so that small heads go by chunks and their logits are lazy."""
    free = ["LEAST_CLASSES", "CLASSES_PER_FEATURE", "LEAST_LOGITS", "ROWS_PER_FEATURE"]
    patches = {}
    if program.seed % 2:  # Few programs would reach this with their own sizes.
        patches["logits.heads._holds_the_logits_gradient"] = lambda *_: True
    if program.seed % 5:  # In the others, the sizes decide whether the copy of a weight fits.
        patches["logits.analysis.room.Room.beside"] = lambda *_: math.inf
    if program.reads_late:  # Plain logits become lazy again within a phase.
        patches["logits.lazy.habit._FIRST_PAUSE"] = 2
    if program.architecture.ending:
        free += ["CLASSES_PER_FEATURE_WITHOUT_A_LOSS", "CLASSES_PER_FEATURE_AT_A_BREAK"]
        patches["logits.chunked.chunks._CPU_ROWS"] = (88, 88)
    patches |= {f"logits.analysis.layers.{name}": 0 for name in free}
    with patched({f"lazybwd.{name}": value for name, value in patches.items()}):
        yield
