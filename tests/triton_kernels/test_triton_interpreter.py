"""Triton kernels run on CPU tensors in Triton's interpreter, behind `torch.compile(backend="lazybwd")`."""

import pytest
from padded_encoder import assert_kernels_move_the_rows
from triton_cases import HEADS, INTERPRETED
from triton_harness import run_recipe

ROWS_OF_16 = [16, 1]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return run_recipe("recipe_generated.py", tmp_path_factory, TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def user_written(tmp_path_factory):
    return run_recipe("recipe_user_written.py", tmp_path_factory, TRITON_INTERPRET="1")


def assert_one_kernel_reads_in_place(result):
    assert result["difference"] is None
    assert [name[:7] for name in result["kernels"]] == ["triton_"]
    assert result["read_in_place"]
    assert (result["variants"], result["copies"], result["fallbacks"], result["replays"]) == (1, 0, 0, 0)


@pytest.mark.parametrize("layout", INTERPRETED)
@pytest.mark.parametrize("region", ["pointwise", "normalised"])
def test_a_generated_kernel_reads_the_tangent_where_it_lies(generated, region, layout):
    assert_one_kernel_reads_in_place(generated[f"{region}, {layout}"])


@pytest.mark.parametrize(
    ("case", "has_gradient"),
    [("second undefined", [True, False]), ("first undefined", [True, True]), ("two layouts", [True, True])],
)
def test_a_generated_kernel_reads_only_the_tangents_that_arrive(generated, case, has_gradient):
    assert_one_kernel_reads_in_place(generated[case])
    assert generated[case]["has_gradient"] == has_gradient


@pytest.mark.parametrize(
    "case",
    [
        "dense",
        "transposed and expanded",
        "sliced and misaligned",
        "transposed, second unused",
        "expanded, second unused",
        "triton_op",
        "constexpr",
        "autotuned",
    ],
)
def test_a_user_written_kernel_gets_the_strides_it_was_traced_with(user_written, case):
    result = user_written[case]
    assert result["difference"] is None
    assert result["strides"] == [[ROWS_OF_16] * 4]
    assert (result["variants"], result["fallbacks"], result["replays"]) == (1, 0, 0)


def test_only_the_tangents_of_a_user_written_kernel_that_lie_otherwise_are_copied(user_written):
    assert user_written["dense"]["copies"] == 0
    assert user_written["transposed and expanded"]["copies"] == 2  # The third goes to a generated kernel.


def test_a_user_written_kernel_does_not_run_when_none_of_its_outputs_is_used(user_written):
    result = user_written["both unused"]
    assert result["difference"] is None
    assert result["strides"] == []
    assert result["has_gradient"] == [False, True]


def test_a_scatter_and_a_cast_each_add_into_grad_in_one_kernel(generated):
    result = generated["added in place"]
    assert result["added"] == ["table", "weight"]
    assert [[name[:7] for name in kernels] for kernels in result["kernels"]] == [["triton_"]] * 2


@pytest.mark.parametrize("formula", HEADS)
def test_a_heads_kernel_gives_the_losses_and_overwrites_the_logits_with_their_gradient(generated, formula):
    assert {name[:7] for name in generated[f"head, {formula}"]["kernels"]} == {"triton_"}


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_one_set_of_packed_kernels_gives_eagers_values_for_two_shares_of_padding(generated, half):
    result = generated[f"packed {half}"]
    assert result["skipped"] == result["padding"]
    assert_kernels_move_the_rows(result["graphs"], in_forward=half == "forward")
