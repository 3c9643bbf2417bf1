"""A slice of `make test-ops`, and that the sweep can fail."""

import json
import subprocess
import sys
from pathlib import Path

import op_cases
import pytest
import torch

SWEEP = Path(__file__).with_name("op_sweep.py")


def sweep(results, *arguments):
    command = [sys.executable, SWEEP, "--results", results, "--inputs", "1", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_seeded_slice_of_the_operator_database_matches_eager(tmp_path):
    done = sweep(tmp_path, "--sample", "24")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "24 operators" in done.stdout


def test_a_sweep_resumes_from_its_results_and_fails_on_a_wrong_gradient(tmp_path):
    row = {"operator": "sin", "cases": [["pass", ""], ["wrong", "from an earlier run"]]}
    (tmp_path / "lazybwd_eager-seed0-inputs1.jsonl").write_text(json.dumps(row) + "\n")
    done = sweep(tmp_path, "--only", "sin", "cos", "--shard", "0/2")
    assert done.returncode == 1
    assert "wrong: sin: from an earlier run\n1 operators" in done.stdout


@pytest.mark.parametrize("got", [None, torch.ones(2)])
def test_the_comparison_tells_none_and_other_values_from_zeros(got):
    assert op_cases.mismatch([got], [torch.zeros(2)])
    assert not op_cases.mismatch([got], [got])
