"""A seeded slice of `make fuzz`, and proof that the fuzzer can fail."""

import pytest
import torch
from fuzz_chains import FIRST_CHAIN_SEED, check_chain
from fuzz_command import main, program_of
from fuzz_drawing import draw
from fuzz_habits import with_habits
from fuzz_reading import with_reads
from fuzz_tokens import FIRST_TOKEN_SEED
from fuzz_verdicts import COMPARED, FINDINGS, Verdict, check

from lazybwd.cut.exposure import Exposure
from lazybwd.logits.analysis.examples import name_of
from lazybwd.logits.analysis.layers import Exposed
from lazybwd.rows.program import STEPS

ONCE_FAILED = [40, 250, 329, 332, 341, 472]
"""Without their habits."""


def passing_coverages(programs):
    outcomes = [check(program, "lazybwd_eager") for program in programs]
    assert not "\n\n".join(each.report() for each in outcomes if each.has(*FINDINGS))
    assert all(each.has(*COMPARED) for each in outcomes)
    return [each.coverage for each in outcomes]


def test_random_training_programs_give_eagers_gradients():
    coverages = passing_coverages(with_habits(draw(seed)) for seed in range(8))
    assert any(each.lost_bet for each in coverages)
    assert any(each.added_in_place for each in coverages)
    assert any(each.ran_in_stages for each in coverages)
    assert any(each.watched_an_output for each in coverages)


def test_programs_that_once_failed_give_eagers_gradients():
    assert any(each.lost_bet for each in passing_coverages(map(draw, ONCE_FAILED)))


def test_the_fuzzer_finds_a_backward_that_reads_the_users_memory(monkeypatch):
    monkeypatch.setattr(Exposure, "needs_a_copy", lambda *_, **__: False)
    # It starts at a seed that shows the fault, and looks further in case the tables have grown.
    assert any(check(draw(seed), "lazybwd_eager").has(Verdict.WRONG) for seed in range(15, 115))


def test_the_command_fails_on_an_error_that_stock_does_not_have(monkeypatch, capsys):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("lazybwd.forward.backward.prepare", fail)
    assert main(["--backend", "lazybwd_eager", "--programs", "1", "--no-habits"]) == 1
    assert 'make fuzz ARGS="--backend lazybwd_eager --no-habits --seed 0"' in capsys.readouterr().out


def with_heads(seed):
    return with_reads(with_habits(draw(seed, heads=True)))


def test_logits_that_are_read_at_random_moments_have_eagers_values():
    coverages = passing_coverages(with_heads(seed) for seed in (2, 39, 485))
    assert any(each.read_late and each.chunked for each in coverages)
    assert any(each.read_late and not each.chunked for each in coverages)
    assert any(each.lazy_again for each in coverages)
    assert any(each.long_way for each in coverages)


@pytest.mark.parametrize("factor", Exposed._fields)
def test_the_fuzzer_finds_lazy_logits_that_do_not_copy_a_factor(monkeypatch, factor):
    monkeypatch.setattr(
        "lazybwd.logits.analysis.layers.Exposed", lambda *both: Exposed(*both)._replace(**{factor: False})
    )
    assert any(check(with_heads(seed), "lazybwd_eager").has(Verdict.WRONG) for seed in range(485, 585))


def test_programs_with_a_head_give_eagers_gradients():
    programs = [with_heads(seed) for seed in (170, 401)]
    coverages = passing_coverages(programs)
    assert all(each.chunked for each in coverages) and any(each.read for each in coverages)
    assert any(each.architecture.has_users_operators for each in programs)


def test_heads_that_share_their_labels_give_eagers_gradients():
    program = with_heads(389)
    assert program.architecture.shares_labels and passing_coverages([program])[0].chunked_several


def test_the_fuzzer_finds_an_operator_that_is_matched_by_its_name(monkeypatch):
    for module in ("graph.operators", "logits.analysis.layers"):
        monkeypatch.setattr(f"lazybwd.{module}.pytorch_name", name_of)
    monkeypatch.setattr("lazybwd.logits.analysis.flows.name_in_python", lambda function: function.__name__)
    assert any(check(with_heads(seed), "lazybwd_eager").has(Verdict.WRONG) for seed in range(241, 341))


def with_tokens(seed):
    return program_of(FIRST_TOKEN_SEED + seed)


def test_token_models_give_eagers_gradients():
    coverages = passing_coverages(map(with_tokens, (24, 49)))
    assert any(each.skipped_in_a_forward for each in coverages)
    assert any(each.skipped_in_a_backward for each in coverages)


def test_the_fuzzer_finds_live_rows_that_are_skipped(monkeypatch):
    nonzero = STEPS["nonzero"]
    monkeypatch.setitem(STEPS, "nonzero", lambda *arguments: nonzero(*arguments).roll(1))
    assert any(check(with_tokens(seed), "lazybwd_eager").has(Verdict.WRONG) for seed in range(49, 149))


def test_the_fuzzer_finds_an_analysis_of_rows_that_fails(monkeypatch):
    monkeypatch.setattr("lazybwd.rows.joint.layout_of", None)
    assert check(with_tokens(24), "lazybwd_eager").has(Verdict.ERROR)


def test_chains_of_operators_on_logits_give_eagers_results():
    outcomes = [check_chain(FIRST_CHAIN_SEED + seed, "lazybwd_eager") for seed in range(10)]
    assert not "\n\n".join(f"{each.chain}\n{each.failure}" for each in outcomes if each.failure)
    assert any(each.stats["chunked_forwards"] and each.stats["deferred_computed"] for each in outcomes)


def test_the_fuzzer_finds_a_record_that_outlives_a_write(monkeypatch):
    monkeypatch.setattr("lazybwd.logits.reducing.real.RealHost.copy", lambda _, tensor: tensor.detach())
    assert any(check_chain(FIRST_CHAIN_SEED + seed, "lazybwd_eager").failure for seed in range(40))
