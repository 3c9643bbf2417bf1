"""Decides what becomes of a new graph's heads. One whose logits are not returned goes by chunks from the first call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import GraphModule

from lazybwd._torch.aot import inductor
from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import Settings
from lazybwd.core import records
from lazybwd.core.costs import HeadCost
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.loss_head import matching, rewriting


class Heads(NamedTuple):
    module: GraphModule
    """The graph to compile."""
    chunked: list[str]
    """The heads that it computes by chunks."""
    any_waits: bool = False
    """Whether another could, once its logits are deferred."""
    costs: tuple[HeadCost, ...] = ()

    @staticmethod
    def of(module: GraphModule, settings: Settings, options: Options, record: RegionRecord) -> "Heads":
        if not options.chunk_loss:
            return Heads(module, [])
        try:
            found = matching.find_heads(module, record, settings.cudagraphs)
            now = [head for head in found if not head.logit_outputs]
            chunked = rewriting.by_chunks(module, now, settings) if now else module
        except Exception as error:
            if inductor.is_transient(error):
                raise
            logs.log_failure(error)
            record.fall_back(f"its logits are computed whole, because their chunks failed: {records.summary(error)}")
            return Heads(module, [])
        why = "have not gone unread for long enough" if options.defer_outputs else "defer_outputs is off"
        for head in found:
            if head.logit_outputs:
                record.note_not_chunked(f"its logits are returned, and {why}", head.name)
        return Heads(chunked, [head.name for head in now], now != found, tuple(head.cost for head in now))

    def counted(self, run: Callable[..., Any], record: RegionRecord) -> Callable[..., Any]:
        names = self.chunked
        record.note_heads(self.costs)

        def count_and_run(*inputs: Any) -> Any:
            record.count_chunked(names)
            return run(*inputs)

        return count_and_run if names else run
