"""Whole blocks, lowered for sm_90 by stock and by lazybwd. Kernels and bytes are counted, and nothing is timed."""

import pytest
from triton_harness import run_on_fake_cuda

BLOCKS = ["llama block", "vit block", "resnet block"]
REGIONS = [*BLOCKS, "layer norm", "softmax", "linear", "linear on 129 rows"]


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    return run_on_fake_cuda("recipe_blocks.py", tmp_path_factory)


def strided(result):
    return {layout: row for layout, row in result.items() if "copied" in row and layout != "dense"}


@pytest.mark.parametrize("block", BLOCKS)
def test_where_stock_guesses_right_the_kernels_are_stocks(lowered, block):
    result = lowered[block]
    for half in ("forward launches", "launches"):
        assert result[half]["lazybwd"] == result[half]["stock"]
        assert {launch[:6] for launch in result[half]["stock"]} >= {
            "triton",
            "extern" if half != "launches" else "torch.",
        }
    assert result["dense"]["lazybwd"] == result["dense"]["stock"] > 0


@pytest.mark.parametrize("region", REGIONS)
def test_no_strided_tangent_moves_more_bytes_than_in_stock(lowered, region):
    rows = strided(lowered[region])
    assert {layout: row for layout, row in rows.items() if row["lazybwd"] > row["stock"]} == {}
    assert not rows["half of a cat"]["copied"]
    assert rows["half of a cat"]["lazybwd"] < rows["half of a cat"]["stock"]


@pytest.mark.parametrize(
    ("region", "layout", "copied"),
    [
        ("linear", "one more column", True),
        ("linear", "misaligned", True),
        ("linear", "transposed", False),
        ("linear on 129 rows", "transposed", True),
        ("llama block", "one more column", True),
        ("layer norm", "one more column", False),
    ],
)
def test_a_matmul_never_loses_its_alignment(lowered, region, layout, copied):
    assert lowered[region][layout]["copied"] == copied


def test_alignment_is_judged_for_each_call_under_dynamic_shapes(lowered):
    assert lowered["dynamic linear"]["copied"] == [False, True, False]


def test_a_tangent_with_gaps_is_not_fetched_by_several_kernels(lowered):
    assert lowered["layer norm"]["every other column"]["copied"]


@pytest.mark.parametrize("plan", ["first plan", "later plan"])
def test_a_bounded_size_gets_stocks_persistent_reductions(lowered, plan):
    result = lowered["bounded softmax"]
    assert [launch[:10] for launch in result["stock"]] == ["triton_per"] * 2
    assert result[plan] == result["stock"]


@pytest.mark.limit("Checkpointed attention with dropout")
def test_under_cuda_graphs_only_attention_that_recomputes_its_dropout_is_left_to_stock(lowered):
    assert lowered["checkpointed attention"]["left to stock"] is None
    assert "recomputes random numbers" in lowered["checkpointed attention with dropout"]["left to stock"]
