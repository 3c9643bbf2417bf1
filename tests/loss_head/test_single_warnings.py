"""A message that is logged only once does not keep logits from their loss."""

import functools
import logging

import pytest
import torch
from support import counts
from support.language_models import LanguageModel, flat


class Logger(logging.Logger):
    def __init__(self):
        super().__init__("test")
        self.messages = []

    @functools.cache  # noqa: B019
    def warning_once(self, message):
        self.messages.append(message)

    def warning(self, message):
        self.messages.append(message)


@pytest.mark.parametrize(
    ("method", "options", "regions", "messages"),
    [
        ("warning_once", None, 1, 1),
        ("warning_once", {"chunk_loss": False}, 2, 1),
        ("warning", None, 2, 3),
    ],
)
def test_each_message_is_logged_as_often_as_in_eager(small_heads, method, options, regions, messages):
    model, logger = LanguageModel(), Logger()

    @torch.compile(backend="lazybwd_eager", options=options)
    def forward(ids, labels):
        logits = model.head(model.embed(ids))
        getattr(logger, method)("about the loss")
        return flat(logits, labels)

    for _ in range(3):
        forward(*model.batch()).backward()
    assert counts("regions", "chunked_forwards") == [regions, 3 * (regions == 1)]
    assert logger.messages == ["about the loss"] * messages


def test_another_backend_still_breaks_its_graph_afterwards(small_heads):
    model, logger, graphs = LanguageModel(), Logger(), []

    def forward(ids, labels):
        logits = model.head(model.embed(ids))
        logger.warning_once("about the loss")
        return flat(logits, labels)

    for backend in ("lazybwd_eager", lambda graph, _: graphs.append(graph) or graph):
        torch.compile(forward, backend=backend)(*model.batch())
    assert (counts("chunked_forwards"), len(graphs)) == ([1], 2)
