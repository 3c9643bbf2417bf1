"""lazybwd's variants, lowered on fake CUDA tensors to PTX for sm_90. Nothing here says how fast they are."""

import re

import pytest
from triton_cases import HEADS
from triton_harness import run_on_fake_cuda

VECTORISED = ["dense", "aligned offset", "16 of 32 columns", "transposed", "expanded outer"]
SCALAR = ["16 of 17 columns", "misaligned", "expanded inner", "expanded scalar"]
CASES = [f"{region}, {layout}" for region in ("pointwise", "normalised") for layout in VECTORISED + SCALAR]
CASES.remove("normalised, transposed")


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    return run_on_fake_cuda("recipe_ptx.py", tmp_path_factory)


def is_vector(load):
    return bool(re.match(r"ld\.global\S*\.v4", load))


@pytest.mark.parametrize("case", [*CASES, "second undefined", "first undefined"])
def test_a_backward_is_one_kernel_that_allocates_only_gradients(lowered, case):
    result = lowered[case]
    assert result["difference"] is None
    assert result["code"].count("def triton_") == 1
    assert result["targets"] == ["sm_90a"]
    assert result["tangent_loads"]
    assert 1 <= result["code"].count("= empty_strided_cuda(") <= sum(result["has_gradient"])
    assert (result["variants"], result["copies"], result["fallbacks"]) == (1, 0, 0)


@pytest.mark.parametrize(
    "case",
    [
        *(f"pointwise, {layout}" for layout in VECTORISED),
        *(f"normalised, {layout}" for layout in ("dense", "aligned offset", "16 of 32 columns")),
        "second undefined",
    ],
)
def test_a_tangent_in_aligned_runs_is_loaded_four_at_a_time(lowered, case):
    assert {is_vector(load) for load in lowered[case]["tangent_loads"]} == {True}


@pytest.mark.parametrize(
    "case",
    [
        *(f"pointwise, {layout}" for layout in SCALAR),
        # A thread of a reduction may own four rows, and the values of an expanded inner dimension are then adjacent.
        *(f"normalised, {layout}" for layout in SCALAR if layout != "expanded inner"),
        "first undefined",
    ],
)
def test_any_other_tangent_has_no_vector_load(lowered, case):
    assert {is_vector(load) for load in lowered[case]["tangent_loads"]} == {False}


def test_a_transposed_tangent_into_a_norm_is_copied_for_the_dense_kernel(lowered):
    result = lowered["normalised, transposed"]
    assert result["difference"] is None
    assert (len(result["kernels"]), result["variants"], result["copies"], result["fallbacks"]) == (1, 1, 1, 0)
    assert {is_vector(load) for load in result["tangent_loads"]} == {True}


def test_the_backward_of_flex_attention_lowers_to_inductors_template(lowered):
    result = lowered["flex attention"]
    assert result["difference"] is None
    assert sum(name.startswith("triton_tem_") for name in result["kernels"]) == 1
    assert set(result["targets"]) == {"sm_90a"}
    assert (result["variants"], result["fallbacks"]) == (1, 0)


def test_the_kernels_that_add_into_grad_lower_and_allocate_no_gradient(lowered):
    result = lowered["added in place"]
    assert result["added"] == ["table", "weight"]
    assert {re.search(r"\.target (\w+)", ptx)[1] for ptx in result["ptx"]} == {"sm_90a"}
    assert sorted(bool(re.search(r"\b(atom|red)\.global", ptx)) for ptx in result["ptx"]) == [False, True]
    assert not re.search(r"empty_strided_cuda\(.*float32", result["code"])


@pytest.mark.parametrize("formula", HEADS)
def test_a_heads_kernel_lowers_and_allocates_no_second_chunk(lowered, formula):
    result = lowered[f"head, {formula}"]
    assert {re.search(r"\.target (\w+)", ptx)[1] for ptx in result["ptx"]} == {"sm_90a"}
    assert (
        result["temporary_chunks"] == 0 if formula in ("plain", "with everything") else result["temporary_chunks"] < 1
    )
