"""The report on what Dynamo skipped, broke or compiled again."""

import inspect
import json
import sys
from unittest import mock

import pytest
import torch
from support import counts, leaf, mlp
from support.ways_in import DEBUG, python
from torch.utils.checkpoint import checkpoint

import lazybwd


def causes(compiled=None):
    return json.loads(json.dumps(lazybwd.explain(compiled).not_compiled))


def line(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def branches(x):
    x = x.sin()
    if x.sum() > 0:
        return x.cos()
    return x.tan()


def loops(x):
    for _ in range(2):
        x = x.sin()
        torch._dynamo.graph_break()
    return x


def test_a_whole_graph_leaves_nothing_to_say():
    torch.compile(mlp(4, 2), backend=DEBUG)(leaf(2, 4))
    assert causes() == []
    assert "ot compiled" not in str(lazybwd.explain())


def test_a_graph_break_is_told_once_with_its_place_and_reason():
    def outer(x):
        return branches(x * 2) * 2

    torch.compile(outer, backend=DEBUG)(leaf(3))
    (cause,) = causes()
    assert (cause["kind"], cause["source"]) == ("graph break", line(branches, 2))
    assert cause["functions"] == ["outer", "branches"]
    assert "torch.where" in cause["advice"]
    assert f"Graph break at {line(branches, 2)}" in str(lazybwd.explain())


def test_a_skipped_frame_is_told_though_nothing_reached_the_backend():
    fn = torch.compile(loops, backend=DEBUG)
    fn(leaf(3))
    assert counts("regions") == [0]
    (cause,) = causes(fn)
    assert (cause["kind"], cause["source"], cause["functions"]) == ("skipped", line(loops, 3), ["loops"])
    assert "graph_break" in cause["reason"]
    assert "lazybwd compiled nothing." in str(lazybwd.explain())
    assert "Runs in eager: loops" in str(lazybwd.explain())
    torch.compiler.reset()
    assert [each["kind"] for each in causes()] == ["nothing"]


def test_a_skipped_frame_is_remembered_past_dynamos_own_metrics():
    torch.compile(loops, backend=DEBUG)(leaf(3))
    torch._dynamo.utils.clear_compilation_metrics()
    torch.compile(mlp(4, 1), backend=DEBUG)(leaf(2, 4))
    assert [each["kind"] for each in causes()] == ["skipped"]
    assert "Some of the model was NOT compiled" in str(lazybwd.explain())


def test_a_side_effect_in_a_checkpoint_is_told_at_its_line():
    block, seen = mlp(4, 1), []

    def noting(x):
        seen.append(1)
        return block(x)

    def model(x):
        return checkpoint(noting, x * 2, use_reentrant=False)

    torch.compile(model, backend=DEBUG)(leaf(2, 4))
    (cause,) = causes()
    assert (cause["kind"], cause["source"]) == ("skipped", line(noting, 1))
    assert cause["functions"] == [f"all that the checkpoint at {line(model, 1)} runs"]
    assert lazybwd.explain().step["flops"] == 0
    assert "Move that line out of the checkpointed function" in lazybwd.explain().advice
    torch.compiler.reset()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        torch.compile(model, backend=DEBUG)(leaf(2, 4))
    assert causes() == []
    assert lazybwd.explain().step["flops"] > 0


def test_any_break_in_a_checkpoint_is_told_as_skipping_it():
    torch.compile(lambda x: checkpoint(branches, x * 2, use_reentrant=False), backend=DEBUG)(leaf(3))
    (cause,) = causes()
    assert (cause["kind"], counts("regions")) == ("skipped", [1])
    assert "out of the checkpointed function" in cause["advice"]


def scaled(x, name):
    return x * len(name)


def test_recompiles_are_counted_with_the_failed_guard():
    fn = torch.compile(scaled, backend=DEBUG)
    for name in ("a", "bb", "ccc"):
        fn(torch.ones(3), name)
    (cause,) = causes()
    assert (cause["kind"], cause["count"], cause["source"]) == ("recompile", 2, line(scaled, 0))
    assert "name == 'bb'" in cause["reason"]
    assert "Recompiled 2 times: scaled" in lazybwd.explain().details()


def test_a_reached_recompile_limit_is_told():
    fn = torch.compile(scaled, backend=DEBUG)
    with torch._dynamo.config.patch(recompile_limit=2):
        for name in ("a", "bb", "ccc", "dddd"):
            fn(torch.ones(3), name)
    (cause,) = causes()
    assert (cause["kind"], cause["count"]) == ("recompile limit", 1)
    assert "name == " in cause["reason"]
    assert "recompile_limit" in cause["advice"]
    assert "Reached the recompile limit" in str(lazybwd.explain())


def test_another_backends_frames_are_left_out():
    ours, theirs = torch.compile(scaled, backend=DEBUG), torch.compile(scaled, backend="eager")
    theirs(torch.ones(3), "a")
    ours(torch.ones(3), "a")
    theirs(torch.ones(3), "bb")
    for function in (loops, branches):
        torch.compile(function, backend="eager")(leaf(3))
    assert causes() == causes(ours) == []
    assert lazybwd.explain(theirs).regions == []
    assert "This object was not compiled with lazybwd" in str(lazybwd.explain(theirs))


def test_one_objects_report_leaves_out_anothers_frames():
    first, second = torch.compile(loops, backend=DEBUG), torch.compile(branches, backend=DEBUG)
    first(leaf(3))
    second(leaf(3))
    assert [[each["kind"] for each in causes(fn)] for fn in (first, second)] == [["skipped"], ["graph break"]]


def test_the_report_says_why_dynamo_made_no_graph():
    assert "has used lazybwd" in str(lazybwd.explain())
    fn = torch.compile(lambda x: x, backend=DEBUG)
    assert "Dynamo has not traced it" in str(lazybwd.explain())
    with torch.compiler.set_stance("force_eager"):
        fn(leaf(3))
        assert "stance is 'force_eager'" in str(lazybwd.explain())
    fn(leaf(3))
    assert "no tensor operation" in str(lazybwd.explain())


def test_a_fault_in_watching_dynamo_stops_no_compile_and_is_told():
    fn = torch.compile(branches, backend=DEBUG)
    with mock.patch("lazybwd._torch.dynamo.attempts._unsupported", side_effect=KeyError("moved")):
        fn(leaf(3))
    assert counts("regions") == [2]
    assert "This list may be incomplete, because KeyError: 'moved'" in str(lazybwd.explain())


@pytest.mark.parametrize("arguments", [[], ["compile"]])
def test_a_new_process_that_compiled_nothing_says_why(tmp_path, arguments):
    program = """
import sys, lazybwd
if sys.argv[1:]:
    import torch
    torch.compile(torch.nn.Linear(2, 2), backend="lazybwd_eager")(torch.ones(2))
print(lazybwd.explain(), "torch" in sys.modules)
"""
    done = python("-c", program, *arguments, cwd=tmp_path, env={"TORCH_COMPILE_DISABLE": "1"})
    assert ("TORCH_COMPILE_DISABLE=1" if arguments else "No torch.compile in this process") in done.stdout, done.stderr
    assert done.stdout.split()[-1] == str(bool(arguments))


def test_a_checkpoint_is_named_though_its_loop_was_skipped_too():
    def model(x):
        for _ in range(2):
            x = checkpoint(branches, x * 2, use_reentrant=False)
        return x

    torch.compile(model, backend=DEBUG)(leaf(3))
    (cause,) = causes()
    assert cause["functions"] == [f"all that the checkpoint at {line(model, 2)} runs", "model"]


def test_no_callback_of_ours_is_left_for_another_backends_compile():
    seen = []

    def backend(module, _):
        seen.extend(torch._dynamo.callback_handler.end_callbacks)
        return module.forward

    torch.compile(loops, backend=DEBUG)(leaf(3))
    torch.compile(scaled, backend=backend)(leaf(3), "ab")
    assert seen == []


def test_the_rest_of_a_frame_that_dynamo_cannot_resume_is_told_with_the_real_cause():
    class Context:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            pass

    def model(x):
        x = x.sin().cos()
        with Context():
            return branches(x)

    torch.compile(model, backend=DEBUG)(leaf(3))
    (cause,) = causes()
    assert (cause["kind"], cause["source"], cause["functions"]) == ("skipped", line(branches, 2), ["the rest of model"])


def test_the_launcher_reports_on_a_child_whose_only_frame_was_skipped(tmp_path):
    (tmp_path / "parent.py").write_text("import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])\n")
    (tmp_path / "child.py").write_text(f"import torch\n{inspect.getsource(loops)}torch.compile(loops)(torch.ones(3))\n")
    done = python("-m", "lazybwd", "--explain", "--backend", DEBUG, "parent.py", cwd=tmp_path)
    assert "Runs in eager: loops" in done.stderr


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_under_ddp_the_models_breaks_are_told_and_ddps_own_are_not(one_rank):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return loops(super().forward(x))

    fn = torch.compile(torch.nn.parallel.DistributedDataParallel(Model(3, 3)), backend=DEBUG)
    fn(leaf(3)).sum().backward()
    assert [(each["kind"], each["source"]) for each in causes(fn)] == [("skipped", line(loops, 3))]
    assert len(lazybwd.explain(fn).regions) == 1


def test_ddps_cuts_are_no_graph_breaks_and_its_parts_make_one_step(one_rank):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    model = Model(*(torch.nn.Linear(512, 512) for _ in range(3)))
    fn = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=DEBUG, dynamic=True)
    for rows in (4, 5):
        fn(leaf(rows, 512)).sum().backward()
    report = lazybwd.explain(fn)
    assert len(report.regions) > 1
    assert (report.not_compiled, report.step["flops"]) == ([], 3 * 3 * 2 * 5 * 512 * 512)


def test_watching_dynamo_leaves_the_exit_quiet(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch, lazybwd
class Model(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.sin()
model = torch.compile(Model(2, 2), backend="lazybwd_eager")
output = model(torch.ones(2))
output.sum().backward()
""")
    done = python("train.py", cwd=tmp_path)
    assert done.returncode == 0
    assert "Exception ignored" not in done.stderr
