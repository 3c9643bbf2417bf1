"""A second run of a program begins with what the first settled on, and that is a bet like any other."""

import linecache
import subprocess
import sys

import pytest
import torch
from support import SETTLING_STEPS, Heads, assert_same, counts, eager, forwards_by_plan, grads
from support.language_models import LanguageModel
from support.runs import as_in_a_new_process, keeping_notes
from torch import nn
from torch._dynamo.utils import counters

import lazybwd
from lazybwd._torch.dynamo import disk
from lazybwd._torch.dynamo.disk import folder as real_folder
from lazybwd._torch.dynamo.settings import Settings


@pytest.fixture(autouse=True)
def folder():
    with keeping_notes() as path:
        yield path


def two_heads():
    return Heads(), [torch.randn(256, 32)]


def language_model():
    model = LanguageModel()
    return model, model.batch()


def wide_head(rows=128):
    """Its weight is too large to be copied at every step."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(64, 64), nn.Linear(64, 20_000)

        def forward(self, x):
            hidden = self.body(x).tanh()
            return hidden, self.head(hidden)

    return Encoder(), [torch.randn(rows, 64)]


def first_only(step, model, outputs):
    outputs[0].square().mean().backward()


def reading_the_second(step, model, outputs):
    first_only(step, model, outputs)
    return outputs[1].sum().item()


def every_output(step, model, outputs):
    sum(each.square().mean() for each in outputs).backward()


def only_in(steps, use, otherwise=first_only):
    return lambda step, *rest: (use if step in steps else otherwise)(step, *rest)


def train(compile, build, use, steps):
    torch.manual_seed(0)
    model, batch = build()
    forward, seen = compile(model), []
    for step in range(steps):
        model.zero_grad()
        seen.append([use(step, model, forward(*batch)), grads(model)])
    return seen


def runs(compile, build, *uses, steps=SETTLING_STEPS, between=as_in_a_new_process):
    """Each is compared with eager. The statistics are then those of the last."""
    for use in uses:
        between()
        assert_same(train(compile, build, use, steps), train(eager, build, use, steps))


def without_deferral(compile):
    return lambda model: compile(model, options={"defer_outputs": False})


def test_a_second_run_begins_with_the_later_plan(both):
    runs(without_deferral(both), two_heads, first_only, first_only)
    assert forwards_by_plan() == [0, SETTLING_STEPS]
    assert counts("variants") == [1]
    assert lazybwd.explain().regions[0]["bytes_not_saved"] > 0


def test_a_second_run_never_holds_whole_logits(both, small_heads):
    runs(both, language_model, first_only, first_only)
    assert counts("chunked_forwards", "deferred_computed", "variants") == [SETTLING_STEPS, 0, 1]


def test_a_third_run_does_so_too(debug):
    runs(debug, wide_head, first_only, first_only, first_only)
    assert counts("deferred_forwards") == [SETTLING_STEPS]


def test_every_forward_of_the_first_step_defers_if_a_step_has_several(debug):
    for _ in range(2):
        as_in_a_new_process()
        model, batch = wide_head()
        forward = debug(model)
        for _ in range(SETTLING_STEPS):
            sum(forward(*batch)[0].sum() for _ in range(3)).backward()
    assert counts("deferred_forwards") == [3 * SETTLING_STEPS]


def test_a_process_does_not_read_its_own_notes(debug):
    runs(debug, wide_head, first_only, first_only, between=torch.compiler.reset)
    assert counts("deferred_forwards") == [2]


@pytest.mark.parametrize("build", [two_heads, wide_head, language_model])
@pytest.mark.parametrize("use", [every_output, reading_the_second])
def test_a_second_run_that_needs_more_gets_eagers_results(debug, small_heads, build, use):
    runs(debug, build, first_only, use)
    assert 0 < counts("deferred_forwards")[0] <= 3 or forwards_by_plan()[1] > 0


@pytest.mark.parametrize("defers", [False, True])
def test_a_bet_that_was_lost_at_the_start_is_not_made_again(debug, defers):
    compile, build = (debug, wide_head) if defers else (without_deferral(debug), two_heads)
    runs(compile, build, first_only, every_output, every_output)
    assert forwards_by_plan() == [SETTLING_STEPS]


@pytest.mark.parametrize("defers", [False, True])
def test_a_loop_that_needs_more_in_its_first_steps_leaves_no_note(debug, folder, defers):
    compile, build = (debug, wide_head) if defers else (without_deferral(debug), two_heads)
    runs(compile, build, only_in({0}, every_output), steps=2 * SETTLING_STEPS)
    assert forwards_by_plan()[1] > 0
    assert not list(folder.iterdir())


@pytest.mark.parametrize("rows", [128, 32], ids=["copies the weight", "computes the output"])
@pytest.mark.parametrize("step", [0, 6])
def test_an_early_read_after_a_silent_write_works_in_every_run(debug, step, rows):
    def write_and_read(step, model, outputs):
        model.head.weight.data.add_(1)
        return outputs[1].detach().clone(), first_only(step, model, outputs)

    use = only_in({step}, write_and_read)
    runs(debug, lambda: wide_head(rows), use, use)
    assert counts("deferred_forwards", "deferred_computed") == [SETTLING_STEPS, 1 if rows == 128 else SETTLING_STEPS]


def test_an_output_that_was_read_while_it_was_watched_is_watched_again(debug):
    """The reader might be native code, which cannot take a deferred output."""
    use = only_in({4}, reading_the_second)
    runs(debug, wide_head, use, use)
    assert counts("deferred_forwards") == [2]


def test_an_edit_to_a_calling_file_makes_the_run_watch_again(debug, monkeypatch):
    edits, getlines = [], linecache.getlines

    def edit():
        as_in_a_new_process()
        edits.append("# One more line.\n")

    monkeypatch.setattr(linecache, "getlines", lambda name, *rest: getlines(name, *rest) + edits * (name == __file__))
    runs(debug, wide_head, first_only, first_only, between=edit)
    assert counts("deferred_forwards") == [2]


@pytest.mark.parametrize(
    "text", ["", "7", '["0x1"]', "[1, 2, 3]", '["-0x1", "0x1", "0x1"]', '["0xffff", "0xffff", "0x0"]']
)
@pytest.mark.parametrize("build", [two_heads, wide_head])
def test_a_damaged_note_is_a_miss(debug, folder, build, text):
    damaged = []

    def damage():
        as_in_a_new_process()
        damaged.extend(path.write_text(text) for path in folder.iterdir())

    runs(debug, build, first_only, first_only, between=damage)
    assert damaged
    assert forwards_by_plan()[0] == SETTLING_STEPS - 2


def test_a_folder_that_cannot_be_written_is_no_error(debug, folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setattr(disk, "folder", lambda _: folder / "file" / "notes")
    runs(debug, wide_head, first_only, first_only)
    assert counts("deferred_forwards") == [2]


def test_no_notes_are_kept_where_nothing_is_cached():
    assert real_folder(Settings(True, None, {}))
    assert not real_folder(Settings(False, None, {}))
    assert not real_folder(Settings(True, None, {"fx_graph_cache": False}))
    with torch.compiler.config.patch(force_disable_caches=True):
        assert not real_folder(Settings(True, None, {}))


SCRIPT = """
import torch, lazybwd
x, weight = torch.randn(256, 48, requires_grad=True), torch.randn(48, 4096)
forward = torch.compile(lambda x: (x.sin(), x @ weight), backend="lazybwd")
for _ in range(9):
    forward(x)[0].sum().backward()
torch.testing.assert_close(x.grad, 9 * x.cos())
print(lazybwd.stats()["deferred_forwards"])
"""


def test_the_notes_reach_a_new_process_through_inductors_cache(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    printed = [subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True) for _ in range(2)]
    assert printed == ["2\n", "9\n"]


def test_a_dynamic_trunk_is_found_in_the_cache_although_it_is_first_needed_at_another_size(inductor, small_heads):
    for _ in range(2):
        as_in_a_new_process()
        before, model = counters["aot_autograd"].copy(), LanguageModel()
        forward = inductor(model, dynamic=True)
        for step in range(SETTLING_STEPS):
            model.zero_grad()
            forward(*model.batch(length=20 + step))[0].backward()
    assert counts("chunked_forwards") == [SETTLING_STEPS]
    assert (counters["aot_autograd"] - before)["autograd_cache_hit"] == 2  # The whole region and its trunk.
