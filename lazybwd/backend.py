"""The entry points that `torch.compile` finds by name. They need no private API until the self-check has passed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch.fx import GraphModule

from lazybwd._torch.dynamo import stock
from lazybwd.core import records
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.options import split_options
from lazybwd.core.values import Run, Value
from lazybwd.core.waits import WAITS
from lazybwd.frontend.selfcheck import SelfCheck
from lazybwd.report.explain import tell_of_attempts

if TYPE_CHECKING:
    from lazybwd._torch.dynamo.attempts import Attempts

self_check = SelfCheck()


class Backend:
    """Saved modules pickle an instance, so this class's name, module and attributes must stay."""

    def __init__(self, name: str, *, inductor: bool) -> None:
        self.__name__ = self.compiler_name = name
        self._inductor = inductor

    def __call__(
        self,
        module: GraphModule,
        examples: list[Value],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Run:
        ours, theirs = split_options(options or {}, stock.inductor_option_names())
        if self_check.passes():
            from lazybwd._torch.dynamo.settings import Settings
            from lazybwd.frontend.compile_graph import compile_graph

            settings = Settings(self._inductor, mode, theirs, announces=ours.announce_compiles)
            return compile_graph(module, examples, settings, ours, name, self_check.diagnose)
        run = stock.compile_by_name(module, examples, self._inductor, mode, theirs)
        records.register(record := records.RegionRecord(name or "a region", "an unknown line"))
        record.leave_to_stock(str(self_check.failure), warn=False)
        return run

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this. Plans and variants go with Dynamo's own cache."""
        records.clear()
        WAITS.clear()
        if not isinstance(_attempts, Failure):
            _attempts.clear()
        stock.reset_cudagraphs()


def _is_ours(backend: object) -> bool:
    return isinstance(backend, Backend)


def _follow_dynamo() -> "Attempts":
    """Registers our hook with Dynamo at import, since a first graph may never come. The report tells of a failure."""
    from lazybwd._torch.dynamo import wrappers
    from lazybwd._torch.dynamo.attempts import Attempts

    started = Attempts(_is_ours)
    started.start()
    wrappers.mend_those_of(_is_ours)
    return started


_attempts = attempt(_follow_dynamo)
tell_of_attempts(_attempts)
inductor_backend = Backend("lazybwd", inductor=True)
eager_backend = Backend("lazybwd_eager", inductor=False)
