"""The workloads with a large loss head, and the contenders that rewrite it. No test here judges a time."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import accuracy, suites
from models.contenders import EAGER, Contender, roles
from models.heads import rewrites
from models.heads.hand_tuned import IGNORED
from models.heads.rewrites import HAND_TUNED, LIGER, LINEAR_CROSS_ENTROPY
from models.settings import Settings
from models.suites import head_families, heads
from models.suites.huggingface import Size, encoder
from models.task import Workload

DEBUG = Settings("lazybwd_eager")
SMALL = Size(encoder(1, 16, 2, 32, vocab_size=64, tie_word_embeddings=True), 15, 60)
"""Every workload then has a whole chunk of labelled rows, and a shorter one."""
HAS_PEER = hasattr(F, "linear_cross_entropy")
PEER = pytest.param(LINEAR_CROSS_ENTROPY, marks=pytest.mark.skipif(not HAS_PEER, reason="this torch lacks it"))


def small(build):
    task = Workload("", "", "", partial(build, SMALL)).prepare(DEBUG)
    if (bias := getattr(task.model.get_output_embeddings(), "bias", None)) is not None:
        nn.init.normal_(bias)  # It starts at zero, where leaving it out would change nothing.
    return task


def results(role, task, settings=DEBUG):
    runner, losses = Contender(role, task, settings), {}
    for micro_batch in runner.micro_batches:
        loss = runner.forward(micro_batch)
        runner.backward(loss)
        losses[f"loss {micro_batch}"] = loss.detach()
    return losses | runner.gradients()


@pytest.mark.slow
@pytest.mark.parametrize("role", [HAND_TUNED, PEER])
@pytest.mark.parametrize("build", [heads.instruction_tuning, heads.lora, heads.masked_lm, heads.pretraining])
def test_a_rewrite_gives_eagers_loss_and_gradients(build, role):
    task = small(build)
    torch.testing.assert_close(results(role, task), results(EAGER, task))


@pytest.mark.parametrize("role", [HAND_TUNED, PEER])
@pytest.mark.parametrize(("build", "precision"), [(heads.masked_lm, "amp"), (heads.instruction_tuning, "bfloat16")])
@pytest.mark.slow
def test_in_low_precision_a_rewrite_is_as_accurate_as_eager(build, precision, role):
    task = small(build).to("cpu", torch.bfloat16 if precision == "bfloat16" else None)
    got, eager = (results(each, task, replace(DEBUG, **{precision: True})) for each in (role, EAGER))
    if role == LINEAR_CROSS_ENTROPY:  # It gives its loss in bfloat16, where eager's is float32.
        got, eager = ({name: v for name, v in each.items() if not name.startswith("loss")} for each in (got, eager))
    exact = results(EAGER, task.to("cpu", torch.float64))
    share, words = accuracy.worst_error(*({k: v.float() for k, v in each.items()} for each in (got, eager)), exact)
    assert share <= 1, words


def test_the_hand_tuned_head_computes_no_gradient_in_an_evaluation():
    task = small(heads.instruction_tuning)
    runners = [Contender(role, task, replace(DEBUG, backend="eager")) for role in (HAND_TUNED, EAGER)]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(*(runner.forward() for runner in runners))
    assert all(gradient is None for gradient in runners[0].gradients().values())


def test_liger_runs_only_on_cuda_and_where_it_is_installed(monkeypatch):
    def fused(lin_weight, _input, target, bias=None):
        """The signature of Liger's module, whose kernels need a GPU."""
        return F.cross_entropy(F.linear(_input, lin_weight, bias), target)

    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    assert LIGER not in rewrites.available("cuda")
    stand_in = SimpleNamespace(LigerFusedLinearCrossEntropyLoss=lambda: fused)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", stand_in)
    assert LIGER not in rewrites.available("cpu")
    task = replace(small(heads.masked_lm), rewrites=rewrites.available("cuda:0"))
    torch.testing.assert_close(results(LIGER, task), results(EAGER, task))


@pytest.mark.parametrize(
    ("name", "classes", "shapes", "labelled", "trained"),
    [
        ("head_instruction_tuning", 8192, [(4, 256)] * 2, 512, 6 * 16 * 192**2 + 8192 * 192),
        ("head_lora", 8192, [(4, 256)] * 2, 512, 6 * 4 * 8 * 192),
        ("head_masked_lm", 6144, [(8, 128)], 154, (6 * 12 + 1) * 192**2 + (6144 + 512 + 2) * 192),
        ("head_pretraining", 8192, [(4, 256)], 1024, 6 * 16 * 192**2 + 8192 * 192),
    ],
)
def test_the_workloads_have_their_stated_sizes_and_contenders(name, classes, shapes, labelled, trained):
    task = suites.find(name).build(DEBUG)
    labels = [batch.kwargs["labels"] for batch in task.batches]
    assert task.model.get_output_embeddings().weight.shape == (classes, 192)
    assert ([each.shape for each in labels], task.micro_batches) == (shapes, len(shapes))
    assert all((each != IGNORED).sum() == labelled for each in labels)
    assert sum(p.numel() for p in task.model.parameters() if p.requires_grad and p.dim() == 2) == trained
    assert roles(task) == ["eager", "tested", "stock", HAND_TUNED, *[LINEAR_CROSS_ENTROPY] * HAS_PEER]
    assert task.unread_outputs


def test_the_loop_that_reads_logits_takes_their_argmax_and_has_pretrainings_gradients():
    task = small(heads.reading_logits)
    with torch.profiler.profile() as profiler:
        got = results(EAGER, task)
    assert "aten::argmax" in {event.name for event in profiler.events()}
    torch.testing.assert_close(got, results(EAGER, small(heads.pretraining)))
    assert roles(task) == ["eager", "tested", "stock"]


@pytest.mark.parametrize("workload", head_families.WORKLOADS, ids=lambda workload: workload.name)
def test_each_family_has_a_head_that_is_just_large_enough(workload):
    task = workload.prepare(DEBUG)
    batch = task.batches[0]
    outputs = task.model(*batch.args, **batch.kwargs)
    logits = outputs[0] if isinstance(outputs, tuple) else outputs.logits
    assert (logits.shape[-1], logits.nbytes) == (512, 2 * 2**20)
    assert 0 < (batch.inputs()[-1] < 0).float().mean() < 1
    assert task.unread_outputs and task.read(outputs).isfinite()


def test_off_a_cpu_the_families_have_larger_heads():
    shape = head_families.Shape.of(Settings(device="cuda"))
    assert shape.tokens().numel() * shape.classes * 4 >= 64 * 2**20


def test_gpt2_is_not_edited_to_spare_the_compiler_a_graph_break():
    from transformers import GPT2LMHeadModel

    model = suites.find("head_gpt2").build(DEBUG).model
    assert model.loss_type == GPT2LMHeadModel(model.config).loss_type
