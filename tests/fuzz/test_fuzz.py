"""A seeded slice of `make fuzz`, and proof that the fuzzer can fail."""

import pytest
import torch
from fuzz_command import main
from fuzz_drawing import draw
from fuzz_verdicts import COMPARED, FINDINGS, Verdict, check

from lazybwd.cut.exposure import Exposure

ONCE_FAILED = [40, 250, 329, 332, 341, 472]


@pytest.mark.parametrize("seeds", [range(10), ONCE_FAILED], ids=["0-9", "once_failed"])
def test_random_training_programs_give_eagers_gradients(seeds):
    outcomes = [check(draw(seed), "lazybwd_eager") for seed in seeds]
    assert not "\n\n".join(each.report() for each in outcomes if each.has(*FINDINGS))
    assert all(each.has(*COMPARED) for each in outcomes)
    assert any(each.coverage.lost_bet for each in outcomes)


def test_the_fuzzer_finds_a_backward_that_reads_the_users_memory(monkeypatch):
    monkeypatch.setattr(Exposure, "needs_a_copy", lambda *_, **__: False)
    # It starts at a seed that shows the fault, and looks further in case the tables have grown.
    assert any(check(draw(seed), "lazybwd_eager").has(Verdict.WRONG) for seed in range(15, 115))


def test_the_command_fails_on_an_error_that_stock_does_not_have(monkeypatch, capsys):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("lazybwd.runtime.backward.from_saved", fail)
    assert main(["--backend", "lazybwd_eager", "--programs", "1"]) == 1
    assert 'make fuzz ARGS="--backend lazybwd_eager --seed 0"' in capsys.readouterr().out
