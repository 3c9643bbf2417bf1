"""On a GPU the backward runs on the engine's own thread, where only some of the caller's state follows it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
TANGENTS_REPLAY_AND_HOOKS = [
    "replay/test_tangent_types.py",
    "forward/test_cuda_graph_steps.py",
    "replay/test_replay.py",
    "stages/test_stages.py",
    "output_hooks/test_feeding_outputs.py",
    "region/test_unreached_leaves.py",
]
ONE_OF_EACH_KIND = [
    "batched_tangents and False",
    "vmap_over_autograd_grad",
    "nested_vmaps",
    "a_plain_python_subclass",
    "a_wrapper_subclass_on_either_side",
    "test_compiled_autograd",
    "a_step_whose_only_backward_has_no_kernels",
    "retain_graph_comes_and_goes",
    "a_step_goes_on_after_create_graph",
    "separate_backwards_replay_once",
    "a_replay_draws_the_same_masks",
    "inputs_kept_for_a_replay_go_through_saved_tensor_hooks",
    "follows_its_own_autocast_state",
    "a_replay_frees_the_graph",
    "a_hook_may_change_its_weight",
    "a_hook_that_changes_what_a_later_stage_reads",
    "any_backward_may_follow and some_inputs",
    "while_compiles_are_forbidden",
    "every_way_to_look and (not_reached or in_a_penalty or vmapped or under_autocast)",
    "test_under_a_checkpoint",
    "with_stages_and_accumulation",
    "called_only_in_the_steps_that_reach_it",
    "even_after_an_error",
]
SLICES = [
    pytest.param(
        TANGENTS_REPLAY_AND_HOOKS, f"not inductor and ({' or '.join(ONE_OF_EACH_KIND)})", id="one of each kind"
    ),
    pytest.param(
        TANGENTS_REPLAY_AND_HOOKS,
        "not inductor and not is_a_view_of",
        id="tangents, replay and hooks",
        marks=pytest.mark.slow,
    ),
    pytest.param(
        ["gpu/test_gpu_backward.py"],
        "jacobian or dropout or penalty or configuration or island",
        id="through Inductor",
        marks=pytest.mark.slow,
    ),
    pytest.param(
        [
            "passes/test_unused_gradients.py",
            "compiler/test_saved_aliases.py",
            "cut/test_lost_bets.py",
            "dispatch/test_variant_cache.py",
            "planning/test_plans.py",
            "_torch/test_operator_kinds.py",
        ],
        "not inductor",
        id="variants, plans and operators",
        marks=pytest.mark.slow,
    ),
]


@pytest.mark.parametrize(("files", "chosen"), SLICES)
def test_a_slice_of_the_tests_passes_there(files, chosen):
    command = [sys.executable, "-m", "pytest", "-p", "support.stand_ins.device_thread", "-p", "no:cacheprovider"]
    command += ["-q", "-m", "not slow", "-k", chosen, *(str(TESTS / file) for file in files)]
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment |= {"PYTHONPATH": paths, "LAZYBWD_TEST_DEVICE": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    moved, total = map(int, re.search(r"(\d+) of (\d+) backwards ran on the device thread", done.stdout).groups())
    assert moved == total > 0
