"""The Hugging Face `Trainer`, accelerate and peft, on a tiny Llama."""

import os
import runpy
from unittest import mock

import pytest
import torch
from support import check, counts, eager, grads
from support.profiling import products
from support.ways_in import DEBUG, assert_lazybwd_ran, assert_same_weights, clean_slate  # noqa: F401

import lazybwd

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def forget_accelerates_state():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def own_process_state():
    with mock.patch.dict(os.environ):
        yield
    forget_accelerates_state()


def llama(layers=1, vocabulary=32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=layers,
        num_attention_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def sentences(lengths):
    generator = torch.Generator().manual_seed(1)
    return [{"input_ids": torch.randint(1, 32, (length,), generator=generator)} for length in lengths]


def pad(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def run_trainer(directory, *, lora=False, lengths=(6,) * 6, wrap=eager, **arguments):
    forget_accelerates_state()
    model = with_lora(llama()) if lora else llama()
    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(
        wrap(model), arguments, data_collator=pad, train_dataset=sentences(lengths), eval_dataset=sentences([4, 6])
    )
    trainer.train()
    return model, [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


LORA = {"lora": True}
CHECKPOINTING = {"gradient_checkpointing": True}
PADDED = {"lengths": (3, 9, 5, 7, 4, 6)}
EVALUATION = {"eval_strategy": "steps", "eval_steps": 1}


@pytest.mark.parametrize(
    ("backend", "features"),
    [
        pytest.param(DEBUG, {}, id="plain", marks=pytest.mark.slow),
        pytest.param(DEBUG, LORA | CHECKPOINTING | PADDED | EVALUATION, id="everything"),
        pytest.param(DEBUG, LORA, id="lora", marks=pytest.mark.slow),
        pytest.param(DEBUG, CHECKPOINTING, id="checkpointing", marks=pytest.mark.slow),
        pytest.param(DEBUG, PADDED, id="padded", marks=pytest.mark.slow),
        pytest.param(DEBUG, EVALUATION, id="evaluation", marks=pytest.mark.slow),
        pytest.param("lazybwd", LORA | CHECKPOINTING | PADDED | EVALUATION, id="inductor", marks=pytest.mark.slow),
    ],
)
def test_the_trainer_ends_with_eagers_weights(tmp_path, backend, features):
    expected, expected_losses = run_trainer(tmp_path, **features)
    with lazybwd.enable(backend=backend):
        model, losses = run_trainer(tmp_path, torch_compile=True, **features)
    assert_same_weights(model, expected)
    assert len(losses) == (3 if "eval_steps" in features else 0)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert_lazybwd_ran()


def test_smoothed_labels_are_shifted_for_a_peft_model_that_the_trainer_compiles(tmp_path):
    features = {"label_smoothing_factor": 0.1, "lora": True, "lengths": (6, 6)}
    expected, _ = run_trainer(tmp_path, **features)
    with lazybwd.enable(backend=DEBUG):
        model, _ = run_trainer(tmp_path, torch_compile=True, **features)
    assert_same_weights(model, expected)
    assert_lazybwd_ran()


def test_smoothed_labels_are_shifted_for_a_model_that_was_compiled_beforehand(tmp_path):
    features = {"label_smoothing_factor": 0.1, "remove_unused_columns": False, "lengths": (6, 6)}
    expected, _ = run_trainer(tmp_path, **features)
    model, _ = run_trainer(tmp_path, wrap=lambda model: torch.compile(model, backend=DEBUG), **features)
    assert_same_weights(model, expected)
    assert_lazybwd_ran()


def test_accelerate_rejects_the_backends_name_as_the_manual_says(tmp_path):
    with pytest.raises(ValueError, match="LAZYBWD"):
        run_trainer(tmp_path, torch_compile_backend="lazybwd")


def run_accelerate(**plugin):
    forget_accelerates_state()
    accelerator = accelerate.Accelerator(cpu=True, dynamo_plugin=accelerate.utils.TorchDynamoPlugin(**plugin))
    model = llama(layers=2)
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    for _ in range(3):
        optimizer.zero_grad()
        accelerator.backward(prepared(**pad(sentences([6, 6]))).loss)
        optimizer.step()
    return model


@pytest.mark.parametrize("regional", [False, True], ids=["whole", "block by block"])
def test_accelerate_ends_with_eagers_weights(regional):
    expected = run_accelerate(backend="no")
    with lazybwd.enable(backend=DEBUG):
        model = run_accelerate(backend="inductor", use_regional_compilation=regional)
    assert_same_weights(model, expected)
    assert_lazybwd_ran()


def test_save_pretrained_writes_a_checkpoint_for_the_plain_model(tmp_path):
    compiled = lazybwd.compile(llama(), backend=DEBUG)
    compiled.save_pretrained(tmp_path, state_dict=compiled.state_dict())
    assert_same_weights(transformers.LlamaForCausalLM.from_pretrained(tmp_path), llama())


def test_peft_swaps_an_adapter_into_a_compiled_model(tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    other = with_lora(llama())
    for parameter in other.parameters():
        if parameter.requires_grad:
            parameter.data.add_(1)
    other.save_pretrained(tmp_path, save_embedding_layers=False)
    compiled = lazybwd.compile(with_lora(llama()), backend=DEBUG)
    hotswap_adapter(compiled, str(tmp_path), adapter_name="default", torch_device="cpu")
    assert_same_weights(compiled, other)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_bitnets_own_compiles_keep_their_results():
    def run():
        torch.manual_seed(0)
        layer, x = bitnet["AutoBitLinear"](8, 4, online_quant=True), torch.randn(3, 8, requires_grad=True)
        output = layer(x)
        return output, torch.autograd.grad(output.square().sum(), [x, layer.weight])

    # Its decorators run when the module does.
    with lazybwd.enable(backend=DEBUG):
        bitnet = runpy.run_module("transformers.integrations.bitnet")
    with torch.compiler.set_stance("force_eager"):
        expected = run()
    torch.testing.assert_close(run(), expected)
    assert lazybwd.stats()["regions"] > 0
    assert lazybwd.stats()["fallbacks"] == 0


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_transformers_own_compile_of_flex_attention_keeps_its_result(monkeypatch):
    from torch.nn.attention.flex_attention import flex_attention
    from transformers.integrations.flex_attention import WrappedFlexAttention, compile_friendly_flex_attention

    monkeypatch.setattr(WrappedFlexAttention, "_instance", None)
    query, key, value = torch.randn(3, 1, 2, 8, 16)
    with lazybwd.enable(backend=DEBUG):
        result = compile_friendly_flex_attention(query, key, value)
    assert lazybwd.stats()["regions"] == 1
    torch.testing.assert_close(result, flex_attention(query, key, value))


def test_a_llama_that_is_read_for_its_hidden_states_skips_its_logits():
    def program(compile):
        model, ids = llama(vocabulary=8192), torch.randint(32, (4, 64))
        forward, optimizer = compile(model), torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            outputs = forward(input_ids=ids, output_hidden_states=True)
            outputs.hidden_states[-1][..., 0].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert compile is eager or counts("deferred_forwards", "deferred_computed") == [2, 0]
        return outputs.logits + 0

    check(program, lambda model: torch.compile(model, backend=DEBUG))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainers_head_goes_by_chunks(tmp_path, small_heads, bf16):
    features = {"lengths": (3, 9, 5, 7, 4, 6) * 6, "gradient_accumulation_steps": 2, "bf16": bf16}
    expected, _ = run_trainer(tmp_path, **features)
    with lazybwd.enable(backend=DEBUG):
        model, _ = run_trainer(tmp_path, torch_compile=True, **features)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=5e-3 if bf16 else 1e-5)
    assert counts("chunked_forwards") > [5] and counts("deferred_computed") == [0]


def test_gpt2s_warning_does_not_cut_its_logits_off_from_their_loss(small_heads):
    def program(compile):
        sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
        model, ids = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval(), torch.randint(64, (4, 16))
        forward = compile(model)
        for _ in range(2):
            forward(input_ids=ids, labels=ids).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    check(program, lambda model: torch.compile(model, backend=DEBUG), 1e-4)
    assert counts("chunked_forwards") == [2]


def test_the_report_names_a_llama_and_its_outputs_under_the_trainers_bf16_wrapper(tmp_path):
    with lazybwd.enable(backend=DEBUG):
        run_trainer(tmp_path, torch_compile=True, bf16=True)
    (region,) = lazybwd.explain().regions
    assert region["name"] == "LlamaForCausalLM.forward"
    assert "modeling_llama.py" in region["source"]
    variant = region["plans"][0]["variants"][0]
    assert (variant["tangents"][0].partition(":")[0], variant["unused_outputs"]) == ("loss", ["logits"])


def test_the_report_locates_a_recompile_in_the_model_and_not_in_its_decorator(debug):
    forward = debug(llama(), dynamic=False)
    for length in (4, 6):
        forward(**pad(sentences([length] * 2)))
    (cause,) = lazybwd.explain().not_compiled
    assert cause["kind"] == "recompile" and "modeling_llama.py" in cause["source"]


def test_the_report_names_a_llamas_hidden_states(debug):
    model, tokens = llama(2), torch.randint(1, 32, (2, 5))
    model(tokens, output_hidden_states=True)  # The first call installs hooks, which Dynamo cannot trace.
    debug(model)(tokens, output_hidden_states=True).hidden_states[1].sum().backward()
    variant = lazybwd.explain().regions[0]["plans"][0]["variants"][0]
    assert variant["tangents"][0].startswith("hidden_states[1]: ")
    assert variant["unused_outputs"] == ["logits", "hidden_states[0]", "hidden_states[2]"]


def wide_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))


@pytest.mark.usefixtures("few_rows")
def test_a_llamas_checkpointed_layers_are_one_graph_that_skips_its_padding(debug):
    model, batch = wide_llama(), pad(sentences([24, 4, 8, 12]))
    model.activation_checkpointing_enable()

    def program(compile):
        model.zero_grad()
        compile(model)(**batch).loss.backward()
        return grads(model)

    check(program, debug)
    report = lazybwd.explain()
    assert report.not_compiled == [] and report.regions[0]["rows_skipped_share"] > 0.4


@pytest.mark.parametrize(
    ("experts", "dtype"), [("grouped_mm", torch.float32), ("grouped_mm", torch.bfloat16), ("batched_mm", torch.float32)]
)
@pytest.mark.usefixtures("small_heads")
def test_the_report_counts_the_matmuls_of_a_mixture_of_experts_as_the_profiler_does(debug, experts, dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 4}
    config = transformers.MixtralConfig(vocab_size=1024, num_attention_heads=2, num_key_value_heads=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts, dtype=dtype)
    tokens = torch.randint(1024, (8, 8))
    labels = tokens.masked_fill(torch.arange(8) < 5, -100)

    def flops(forward):
        model.zero_grad()
        return 2 * products(lambda: forward(tokens, labels=labels, use_cache=False).loss.backward(), batched=True)

    flops(fn := debug(model))
    stock, ours = flops(model), flops(fn)
    step = lazybwd.explain().step
    assert step["flops"] == pytest.approx(stock, rel=0.03) and step["not_counted"] == []
    assert step["flops_spared"] / step["flops"] == pytest.approx(1 - ours / stock, abs=0.02) and ours < 0.9 * stock


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SFT", "DPO"])
@pytest.mark.usefixtures("few_rows")
def test_trls_defaults_compile_the_layers_once_and_end_with_eagers_weights(tmp_path, name):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    texts = [" ".join(map(str, row["input_ids"].tolist())) + " " for row in sentences([3, 20, 5, 9] * 12)]
    columns = {"completion": texts} if name == "SFT" else {"chosen": texts, "rejected": texts[1:] + texts[:1]}
    wide_llama().save_pretrained(tmp_path)
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}

    def weights(compiles):
        forget_accelerates_state()
        arguments = getattr(trl, f"{name}Config")(
            tmp_path / "out", max_steps=10, per_device_train_batch_size=4, optim="sgd", torch_compile=compiles, **quiet
        )
        arguments.learning_rate, data = 0.1, datasets.Dataset.from_dict({"prompt": ["2 3 4 "] * len(texts), **columns})
        trainer = getattr(trl, f"{name}Trainer")(
            str(tmp_path), args=arguments, train_dataset=data, processing_class=tokenizer
        )
        trainer.train()
        return list(trainer.model.parameters())

    expected = weights(False)
    with lazybwd.enable(backend=DEBUG):
        torch.testing.assert_close(weights(True), expected)
    report = lazybwd.explain()
    assert counts("plans") <= [2] < counts("rows_skipped")
    assert all("trl" in cause["source"] and cause["kind"] != "recompile limit" for cause in report.not_compiled)
    assert len(str(report).splitlines()) < 16 and "skip_padding" in report.advice
