"""Dead rows around CUDA's own kernels of attention, on fake tensors. None of those kernels runs here."""

import pytest
from padded_encoder import WEIGHTS, assert_kernels_move_the_rows
from recipe_rows_cuda import CASES, KERNELS, LENGTHS
from triton_harness import run_on_fake_cuda

HALVES = ["forward", "backward"]
QUICK = [f"analysed {half}, {kernel}" for half in HALVES for kernel in ("flash", "efficient", "cudnn")]
TEXTS = [list(range(length)) for length in LENGTHS]


@pytest.fixture
def result(request, tmp_path_factory):
    cases = QUICK if request.param in QUICK else [case for case in CASES if case not in QUICK]
    return run_on_fake_cuda("recipe_rows_cuda.py", tmp_path_factory, cases)[request.param]


def for_each_kernel(step):
    """The test gets the result of that step, and the name of the operator that PyTorch should have chosen."""
    cases = [(f"{step}, {kernel}", f"_scaled_dot_product_{kernel.split()[0]}_attention") for kernel in KERNELS]
    marked = [pytest.param(*case, id=case[0], marks=() if case[0] in QUICK else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize(("result", "operator"), marked, indirect=["result"])


@for_each_kernel("analysed forward")
def test_every_linear_layer_of_a_pooled_loss_runs_on_the_texts_alone(result, operator):
    assert result["attention"] == [operator, f"{operator}_backward"]
    assert result["is packed"] == [True] * 3 * len(WEIGHTS)
    assert result["sets"] in ([TEXTS], [TEXTS] * 2)


@for_each_kernel("analysed backward")
def test_a_backward_runs_on_the_rows_with_a_gradient_and_on_the_keys_that_they_see(result, operator):
    assert result["attention"] == [f"{operator}_backward"]
    assert result["is packed"] == [True] * 2 * len(WEIGHTS)
    keys = [[0, 1]] * len(TEXTS) if "flash" in operator else TEXTS
    assert sorted(result["sets"]) == [keys, [[1]] * len(TEXTS)]


def assert_is_lowered(result, operator, *, in_forward):
    assert set(result["targets"]) == {"sm_90a"}
    assert_kernels_move_the_rows(result["graphs"], in_forward=in_forward)
    assert f"{operator}_backward" in result["graphs"][1]["calls"]


@for_each_kernel("lowered forward")
def test_a_packed_forward_and_its_backward_lower_to_ptx(result, operator):
    assert_is_lowered(result, operator, in_forward=True)


@for_each_kernel("lowered backward")
def test_a_packed_backward_lowers_to_ptx(result, operator):
    assert_is_lowered(result, operator, in_forward=False)
