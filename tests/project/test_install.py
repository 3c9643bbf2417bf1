"""The package works once installed, away from the checkout, with no import."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, torch
x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
torch.compile(lambda x, w: (x * 2, w * 3), backend="lazybwd_eager")(x, w)[0].sum().backward()
assert "lazybwd" in torch.compiler.list_backends()
print(x.grad.tolist(), w.grad, sys.modules["lazybwd"].__file__)
"""


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_a_wheel(project):
    run(sys.executable, "-m", "build", "--wheel", project)
    return next((project / "dist").glob("*.whl"))


def as_a_git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_a_wheel, pytest.param(as_a_git_url, marks=pytest.mark.slow)])
def test_it_runs_outside_the_checkout(tmp_path, package):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in ("lazybwd", "models"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package(project))
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"lazybwd"}
    output = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert output.strip() == f"[2.0, 2.0] None {site / 'lazybwd' / '__init__.py'}"
