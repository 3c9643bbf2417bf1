"""The workers that a program starts under `python -m lazybwd` get lazybwd too."""

import importlib.util
import socket
import sys
from pathlib import Path

import pytest
import torch
import unedited_training_script as script
from support.ways_in import DEBUG, python

LAZYBWD = ["-m", "lazybwd", "--backend", DEBUG, "--explain"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port={port}"]
# Of accelerate's ways to start several processes, only this one needs no MPI. The script then chooses the CPU.
ACCELERATE = [
    *["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--dynamo_backend=inductor"],
    *["--main_process_ip=127.0.0.1", "--main_process_port={port}"],
]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.parametrize(
    ("command", "way"),
    [
        pytest.param([*LAZYBWD, *TORCHRUN], "ddp", id="around torchrun"),
        pytest.param([*TORCHRUN, *LAZYBWD], "ddp", id="inside torchrun", marks=pytest.mark.slow),
        pytest.param([*LAZYBWD, *ACCELERATE], "accelerate", id="around accelerate launch", marks=pytest.mark.slow),
        pytest.param([*ACCELERATE, *LAZYBWD], "accelerate", id="inside accelerate launch", marks=pytest.mark.slow),
        pytest.param(LAZYBWD, "spawn", id="mp.spawn", marks=pytest.mark.slow),
        pytest.param(LAZYBWD, "lightning", id="Lightning DDP", marks=pytest.mark.slow),
    ],
)
def test_each_rank_trains_with_lazybwd_to_eagers_weights_and_reports(tmp_path, command, way):
    if way in ("accelerate", "lightning") and importlib.util.find_spec(way) is None:
        pytest.skip(f"{way} is not installed")
    port = free_port()
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HOME": str(tmp_path),
    }
    command = [argument.format(port=port) for argument in command]
    result = python(*command, script.__file__, way, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr

    expected = script.build()
    script.train(expected, script.sgd(expected))
    for rank in range(2):
        saved = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(saved["weights"], expected.state_dict())
        assert saved["stats"]["variants"] > 0
        assert saved["stats"]["fallbacks"] == 0
    assert result.stderr.count("lazybwd report") >= 2
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--bf16"], []], ids=["bf16", "float32"])
def test_the_trainers_head_goes_by_chunks_and_its_gradients_add_in_place_on_two_ranks(tmp_path, flags):
    pytest.importorskip("transformers")
    command = [argument.format(port=free_port()) for argument in [*TORCHRUN, *LAZYBWD]]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "HF_HOME": str(tmp_path)}
    trainer_script = Path(__file__).with_name("unedited_trainer_script.py")
    result = python(*command, trainer_script, *flags, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        saved = torch.load(tmp_path / f"{rank}.pt")
        assert (saved["compiled"] - saved["eager"]).norm() < (2e-2 if flags else 1e-4) * saved["eager"].norm()
        assert saved["stats"]["chunked_forwards"] >= 4 and saved["stats"]["bytes_added_in_place"] > 0
        assert (saved["stats"]["deferred_computed"], saved["stats"]["fallbacks"]) == (0, 0)
        assert any(saved["stats"]["saved_bytes"])


@pytest.mark.slow
def test_inductors_compile_workers_run_and_stay_silent(tmp_path):
    (tmp_path / "train.py").write_text("""
import operator, torch, lazybwd
from torch._inductor.compile_worker.subproc_pool import SubprocPool

pool = SubprocPool(1)
assert pool.submit(operator.add, 1, 2).result() == 3
pool.shutdown()
x = torch.ones(4, requires_grad=True)
torch.compile(torch.sin)(x).sum().backward()
torch.testing.assert_close(x.grad, x.cos())
assert lazybwd.stats()["variants"] == 1
""")
    result = python("-m", "lazybwd", "--explain", "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("lazybwd report") == 1
