"""Runs a recipe in a process of its own, since each patches PyTorch and Triton for good, and collects its report."""

import json
import os
import subprocess
import sys
import traceback
import zlib
from pathlib import Path

from filelock import FileLock
from support.haste import compile_with_haste

_HERE = Path(__file__).parent


class Report:
    def __init__(self, results):
        self._results = results

    def __getitem__(self, case):
        result = self._results[case]
        assert "error" not in result, result["error"]
        return result


def run_recipe(script, tmp_path_factory, cases=(), **environment):
    """Runs it once a test run, however many xdist workers ask. Without `cases` it runs them all."""
    name = f"{Path(script).stem}_{zlib.crc32(repr(cases).encode()):x}"
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    directory.mkdir(exist_ok=True)
    output = directory / "report.json"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_HERE.parent), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(directory / "triton"),
        **environment,
    }
    with FileLock(directory / "lock"):
        if not output.exists():
            command = [sys.executable, str(_HERE / script), str(output), *cases]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
    return Report(json.loads(output.read_text()))


def run_on_fake_cuda(script, tmp_path_factory, cases=()):
    """For a recipe that gives the autograd engine fake CUDA tensors."""
    library = tmp_path_factory.getbasetemp() / "no_streams.so"
    if not library.exists():
        subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", _HERE / "no_streams.cpp", "-o", library], check=True)
    return run_recipe(script, tmp_path_factory, cases, LD_PRELOAD=str(library), TRITON_INTERPRET="0")


def write_report(cases):
    """The recipe's side. `cases` maps a name to a function, and one that raises fails only its own tests.

    The command line is the report's path, then any cases to run in place of all.
    """
    compile_with_haste()
    output, *chosen = sys.argv[1:]
    results = {}
    for name in chosen or cases:
        try:
            results[name] = cases[name]()
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(output).write_text(json.dumps(results, indent=1))
