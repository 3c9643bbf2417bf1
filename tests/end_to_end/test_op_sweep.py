"""A slice of `make test-ops`, and that the sweep can fail."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import op_cases
import pytest
import torch

SWEEP = Path(__file__).with_name("op_sweep.py")


def command(results, *arguments):
    return [str(SWEEP), "--results", str(results), "--inputs", "1", *arguments]


def test_a_seeded_slice_of_the_operator_database_matches_eager(tmp_path):
    done = subprocess.run([sys.executable, *command(tmp_path, "--sample", "24")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "24 operators" in done.stdout


def test_a_sweep_resumes_from_its_results_and_fails_on_a_wrong_gradient(tmp_path, monkeypatch, capsys):
    row = {"operator": "sin", "cases": [["pass", ""], ["wrong", "from an earlier run"]]}
    (tmp_path / "lazybwd_eager-seed0-inputs1.jsonl").write_text(json.dumps(row) + "\n")
    # No operator is left to run, so the database need not be imported.
    monkeypatch.setattr(op_cases, "differentiable_operators", lambda: dict.fromkeys(["sin", "cos"]))
    monkeypatch.setattr(sys, "argv", command(tmp_path, "--only", "sin", "cos", "--shard", "0/2"))
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(SWEEP), run_name="__main__")
    assert exit.value.code == 1
    assert "wrong: sin: from an earlier run\n1 operators" in capsys.readouterr().out


@pytest.mark.parametrize("got", [None, torch.ones(2)])
def test_the_comparison_tells_none_and_other_values_from_zeros(got):
    assert op_cases.mismatch([got], [torch.zeros(2)])
    assert not op_cases.mismatch([got], [got])
