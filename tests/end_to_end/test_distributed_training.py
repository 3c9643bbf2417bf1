import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import distributed_programs
import pytest


@pytest.mark.limit("Sparse and DTensor tangents")
@pytest.mark.limit("A hooked output that cannot be separated")
@pytest.mark.limit("`skip_padding` under DDP")
def test_two_ranks_match_eager(tmp_path):
    """One pair of processes runs every program, since starting them takes longer than most programs do."""

    def run(rank):
        command = [sys.executable, distributed_programs.__file__, str(rank), tmp_path / "store"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(run, range(2)))
    for done in ranks:
        assert done.returncode == 0, done.stderr
        outcomes = json.loads(done.stdout.splitlines()[-1])
        assert len(outcomes) == len(distributed_programs.CASES)
        failures = [f"{name}\n{outcome}" for name, outcome in outcomes.items() if outcome != "ok"]
        assert not failures, "\n".join(failures)
