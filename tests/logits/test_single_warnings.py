"""A message that is logged only once does not keep logits from their loss."""

import functools
import logging

import pytest
import torch
from support import counts
from support.language_models import LanguageModel, flat
from torch._dynamo.variables.misc import LoggingLoggerVariable

import lazybwd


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
    assert bool(lazybwd.explain().not_compiled) == (regions > 1)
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


def test_nothing_stays_patched_after_a_failed_compile_or_at_the_recompile_limit():
    stocks = LoggingLoggerVariable.call_method
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: print(x), backend="lazybwd_eager", fullgraph=True)(torch.ones(1))
    assert LoggingLoggerVariable.call_method is stocks
    forward, seen = torch.compile(lambda x, text: x + len(text), backend="lazybwd_eager"), []
    with torch._dynamo.config.patch(recompile_limit=1):
        for text in ("a", "bc"):
            forward(torch.ones(1), text)

    def other_backend(graph, _):
        seen.append(LoggingLoggerVariable.call_method)
        return graph

    torch.compile(torch.sin, backend=other_backend)(torch.ones(1))
    assert seen == [stocks]
