"""Turns outputs into the cross-entropies of linear layers, and layers into the user's own operators.

Each has a generator of its own, so the seeds that get neither draw the same programs with and without them.
"""

import contextlib
import random
import re
from dataclasses import replace
from unittest import mock

from fuzz_head_losses import HEAD_LOSSES, USERS_LOSSES
from fuzz_layers import USERS_LAYERS, USERS_LINEARS
from fuzz_models import Node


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
    if count > 1 and variety.random() < 0.5:  # Only such a head keeps logits outside its saved tensors.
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


@contextlib.contextmanager
def any_head_by_chunks(seed):
    """Few programs accumulate over few rows, so with an odd seed every trunk holds the gradient of its logits."""
    free = dict.fromkeys(["LEAST_CLASSES", "CLASSES_PER_FEATURE", "LEAST_LOGITS", "ROWS_PER_FEATURE"], 0)
    holding = mock.patch("lazybwd.deferral.forms.Forms._holding_logits", lambda _, heads, __: heads)
    with mock.patch.multiple("lazybwd.planning.worth", **free), holding if seed % 2 else contextlib.nullcontext():
        yield
