"""`python -m models` and its sister commands, on the debug backend. No test here judges a time."""

import pytest
import torch
from support import SETTLING_STEPS

from models import __main__ as command
from models import growth, meters, pretrained, report, suites, warm_start
from models.contenders import TESTED, Contender
from models.rows import read_csv
from models.settings import Settings

DEBUG = ["--backend", "lazybwd_eager"]


@pytest.mark.slow
def test_a_crash_is_a_row_and_the_other_rows_survive(tmp_path, capsys):
    output = tmp_path / "out.csv"
    names = ["runner_workloads:crashes", "runner_workloads:two_heads"]
    assert command.main([*DEBUG, "--only", *names, "-n", "2", "--output", str(output)]) == 1
    crashed, *rows = read_csv(output)
    assert (crashed.status, crashed.reason) == ("fail_to_run", "killed by a signal: Aborted")
    by_role = {row.contender: row for row in rows}
    assert set(by_role) == {"eager", "tested", "stock", "by hand"}
    tested = by_role["tested"]
    # The unused head's frontier is copies of its small weights.
    assert by_role["by hand"].held_mem < tested.held_mem < by_role["stock"].held_mem / 2
    assert tested.step_speedup_low <= tested.step_speedup <= tested.step_speedup_high
    assert tested.compile_ratio_low < tested.compile_ratio < tested.compile_ratio_high
    assert 0 < tested.settle_ratio_low < tested.settle_ratio < tested.settle_ratio_high
    assert (tested.plans, tested.fallbacks) == (2, 0)
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    table = capsys.readouterr().out
    assert "Aborted" in table
    assert report.main([str(output), "--output", str(tmp_path / "again.csv")]) == 0
    assert read_csv(tmp_path / "again.csv") == read_csv(output)


def test_a_workload_that_hangs_is_stopped(tmp_path):
    output = tmp_path / "out.csv"
    assert command.main(["--accuracy", "--only", "runner_workloads:hangs", "--timeout", "1", "--output", str(output)])
    assert [row.accuracy for row in read_csv(output)] == ["timeout"]


def test_workloads_are_chosen_by_suite_and_pattern():
    def chosen(*arguments):
        return command.select(command.make_parser().parse_args(arguments))

    assert chosen("--suite", "higher_order") == ["burgers_pinn", "force_matching", "r1_penalty"]
    assert chosen("-k", "^llama", "-x", "lora|blocks|tion$|hooks|graph") == ["llama_hidden_states", "llama_labels"]
    assert all(name.startswith(("small_", "head_")) for name in chosen("--accuracy"))


@pytest.mark.parametrize(
    ("name", "model"), [("test_efficientnet", "EfficientNet"), ("timm:test_vit", "VisionTransformer")]
)
def test_any_timm_name_is_a_workload(name, model):
    assert type(suites.find(name).prepare(Settings(batch_size=2)).model).__name__ == model


def test_any_hugging_face_config_is_a_workload(tmp_path):
    from transformers import OPTConfig

    sizes = {"hidden_size": 16, "ffn_dim": 16, "word_embed_proj_dim": 16, "num_attention_heads": 2, "vocab_size": 50}
    OPTConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    assert type(suites.find(f"hf:{tmp_path}").prepare(Settings()).model).__name__ == "OPTForCausalLM"


@pytest.mark.slow
@pytest.mark.parametrize("axis", growth.AXES)
def test_the_calls_of_a_step_grow_no_faster_than_the_graph(axis):
    def calls(count):
        torch.compiler.reset()
        runner = Contender(TESTED, growth.AXES[axis](count), Settings(backend="lazybwd_eager"))
        for _ in range(SETTLING_STEPS):
            runner.step()
        return meters.python_calls(runner)

    small, medium, large = map(calls, (2, 6, 10))
    assert 0 < large - medium <= medium - small


@pytest.mark.slow
def test_a_warm_start_compiles_no_kernel():
    cold, warm = warm_start.measure("runner_workloads:two_heads", Settings(repeat=1))["tested"]
    assert cold.cpp_compiles > 0
    assert (warm.cpp_compiles, warm.plans) == (0, 2)


@pytest.mark.slow
def test_pretrained_models_follow_eager():
    assert pretrained.main([]) == 0
