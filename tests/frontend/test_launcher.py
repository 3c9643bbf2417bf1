"""`python -m lazybwd` runs a program as plain `python` would, but for torch.compile."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.ways_in import DEBUG, python

from lazybwd.frontend import launcher

DESCRIBE = """
import json, sys, __main__
spec = __main__.__spec__
state = [sys.argv, sys.orig_argv, sys.path, __name__, __file__, spec and spec.name, str(sys.flags), sys.warnoptions]
print(json.dumps([*state, sys.stdin.read(), "torch" in sys.modules, "sitecustomize" in sys.modules]))
"""


def outcome(result):
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("flags", "launch", "program"),
    [
        ([], ["-m", "lazybwd"], ["package/train.py"]),
        (["-O", "-W", "ignore", "-u"], ["-O", "-W", "ignore", "-um", "lazybwd"], ["-m", "package.train"]),
    ],
    ids=["script", "module"],
)
def test_the_program_sees_what_it_would_under_plain_python(tmp_path, flags, launch, program):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/train.py").write_text(DESCRIBE + "sys.exit(7)")
    program = [*program, "--explain", "--", "-m", "two words", "", "--help"]
    expected = python(*flags, *program, cwd=tmp_path, input="typed")
    assert expected.returncode == 7
    assert outcome(python(*launch, "--max-variants", "3", *program, cwd=tmp_path, input="typed")) == outcome(expected)


@pytest.mark.parametrize("script", ["fails.py", "missing.py"])
def test_an_error_reads_as_under_plain_python(tmp_path, script):
    (tmp_path / "fails.py").write_text("def step():\n    raise KeyError('loss')\nstep()\n")
    expected = python(script, cwd=tmp_path)
    assert expected.returncode != 0
    assert outcome(python("-m", "lazybwd", script, cwd=tmp_path)) == outcome(expected)


def test_signals_reach_the_program_and_its_death_by_one_is_reported(tmp_path):
    (tmp_path / "waits.py").write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b'handled\\n'))\n"
        "os.write(1, b'ready\\n')\n"
        "time.sleep(300)\n"
    )
    command = [sys.executable, "-m", "lazybwd", "waits.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGUSR1)
            assert process.stdout.readline() == "handled\n"
        finally:
            process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_children_keep_the_users_sitecustomize_and_neither_import_torch_nor_report(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('customised', flush=True)\nowner = 'user'\n")
    (tmp_path / "train.py").write_text(
        "import sitecustomize, subprocess, sys\n"
        "print(sitecustomize.owner, 'torch' in sys.modules, 'lazybwd' in sys.modules, flush=True)\n"
        "if len(sys.argv) == 1:\n"
        "    subprocess.run([sys.executable, __file__, 'child'])\n"
    )
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = python("-m", "lazybwd", "--explain", "train.py", cwd=tmp_path, env={"PYTHONPATH": path})
    # The first is the launcher's own start.
    assert result.stdout.splitlines() == ["customised", *["customised", "user False False"] * 2]
    assert result.stderr.count("lazybwd report") == 1
    assert "Nothing was compiled" in result.stderr


def test_flags_reach_the_backend_and_explain_prints_the_report_even_after_an_error(tmp_path):
    (tmp_path / "train.py").write_text("""
import importlib.util, json, os
assert importlib.util.find_spec("torch")
os.environ["OMP_NUM_THREADS"] = "1"
from torch import compile
import torch, lazybwd
assert torch.get_num_threads() == 1
assert type(torch.__loader__) is type(json.__loader__)

def describe(compiled):
    backend = torch._dynamo.eval_frame.innermost_backend(compiled.dynamo_ctx.callback)
    return backend.compiler_name, getattr(backend, "kwargs", None)

model = compile(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
named = compile(torch.nn.Linear(2, 2), backend="inductor")
print(json.dumps([describe(model), describe(named), lazybwd.stats()["variants"], str(lazybwd.explain())]))
raise SystemExit(3)
""")
    flags = ["--explain", "--backend", DEBUG, "--default-only", "--max-variants=3", "--no-repartition"]
    result = python("-m", "lazybwd", *flags, "train.py", cwd=tmp_path, env={"OMP_NUM_THREADS": "2"})
    assert result.returncode == 3, result.stderr
    default, named, variants, report = json.loads(result.stdout)
    assert default == [DEBUG, {"options": {"max_variants": 3, "repartition": False}}]
    assert named == ["inductor", None]
    assert variants == 1
    assert result.stderr.count(report) == 1


def test_a_program_may_import_lazybwd_before_torch_and_turn_it_off(tmp_path):
    (tmp_path / "train.py").write_text("""
import lazybwd, torch
print(type(torch.compile.__kwdefaults__["backend"]).__module__)
lazybwd.disable()
print(type(torch.compile.__kwdefaults__["backend"]).__module__)
""")
    result = python("-m", "lazybwd", "--explain", "train.py", cwd=tmp_path)
    assert result.stdout.split() == ["lazybwd._torch.patches.reroute", "builtins"], result.stderr
    assert "lazybwd report" in result.stderr
    assert "Traceback" not in result.stderr


def test_an_interpreter_that_would_ignore_the_hook_is_refused(tmp_path):
    result = python("-E", "-m", "lazybwd", "train.py", cwd=tmp_path)
    assert result.returncode == 2
    assert "-E, -I and -S" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "keywords", "program"),
    [
        ("train.py --max-variants 2", {}, "train.py --max-variants 2"),
        ("--keep-inputs true -m train -m 1", {"keep_inputs": True}, "-m train -m 1"),
        ("--keep-inputs=auto --repartition -mtrain", {"keep_inputs": "auto", "repartition": True}, "-mtrain"),
        ("--no-fuse-accumulation --no-stages train.py", {"fuse_accumulation": False, "stages": False}, "train.py"),
        ("--no-defer-outputs train.py", {"defer_outputs": False}, "train.py"),
        ("--no-chunk-loss train.py", {"chunk_loss": False}, "train.py"),
        ("--skip-padding train.py", {"skip_padding": True}, "train.py"),
        ("--unused-gradients zeros -- -odd.py", {"unused_gradients": "zeros"}, "-- -odd.py"),
    ],
)
def test_flags_end_where_the_program_starts(arguments, keywords, program):
    assert launcher.parse(arguments.split()) == ({"explain": False, "enable": keywords}, program.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max-variant 2 train.py", "closest valid one is '--max-variants'"),
        ("--max-variants 0 train.py", "at least 1"),
        ("--max-variants many train.py", "must be an int"),
        ("--unused-gradients zero train.py", "closest is 'zeros'"),
        ("--backend inductor train.py", "invalid choice"),
        ("--max-variants", "expected one argument"),
        ("--explain", "Give a script"),
        ("-m", "Give a script"),
    ],
)
def test_a_bad_command_line_fails_before_the_program_starts(capsys, arguments, message):
    with pytest.raises(SystemExit) as exit:
        launcher.parse(arguments.split())
    assert exit.value.code == 2
    assert message in capsys.readouterr().err
