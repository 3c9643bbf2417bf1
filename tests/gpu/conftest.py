import functools

import pytest


@pytest.fixture
def inductor(inductor, request):
    """In `make test` it is the debug backend, since Inductor would take minutes for these tests."""
    from gpu_support import BACKEND  # This file may be loaded before `pytest_configure` has chosen the device.

    keeps_inductor = request.node.get_closest_marker("keeps_inductor")
    return inductor if keeps_inductor else functools.partial(inductor, backend=BACKEND)
