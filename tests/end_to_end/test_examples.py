import os
import re
import subprocess
import sys

import pytest

import lazybwd
from examples import ddp, gradient_penalty, pinn


@pytest.mark.parametrize("backend", ["lazybwd_eager", pytest.param("lazybwd", marks=pytest.mark.slow)])
@pytest.mark.parametrize("example", [gradient_penalty, pinn])
def test_an_example_learns_as_it_does_in_eager(example, backend):
    losses = example.train(backend)
    assert lazybwd.stats()["replays"] > 0
    assert losses[-1] < losses[0] / 2
    assert losses == pytest.approx(example.train("eager"), abs=1e-3)


@pytest.mark.slow
def test_the_ddp_example_learns_and_leaves_its_unused_head_alone():
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, ddp.__file__, "lazybwd_eager"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert last < first / 4
    assert done.stdout.endswith("gradient: None\n")
