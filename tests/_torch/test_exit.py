"""The process ends cleanly after a compile on the engine's own thread, as a device's backward has."""

import threading
import time
from unittest import mock

import pytest
from support import leaf

from lazybwd._torch.dynamo import settings


@pytest.mark.parametrize(("name", "waits"), [("Dummy-1", 1), ("Thread-1", 0)])
def test_the_exit_waits_once_for_the_engines_thread_and_for_no_other(debug, name, waits):
    losses = debug(lambda x: x.sin())(leaf(3)).sum(), debug(lambda x: x.cos())(leaf(3)).sum()
    settings._wait_for_the_engine_at_exit.cache_clear()
    with mock.patch("atexit.register") as register:
        thread = threading.Thread(target=sum(losses).backward, name=name)
        thread.start()
        thread.join()
    assert [call.args[0] for call in register.call_args_list].count(time.sleep) == waits
