"""Fine-tune distilgpt2 with `Trainer` to continue a prompt: masked prompts, padded batches and accumulation."""

from typing import Any

import peft
import transformers

from models.trainers.jobs import common, hugging_face

MODEL = "distilbert/distilgpt2"


def load_model(lora: bool) -> Any:
    # Compiled dropout draws other masks than eager's, and the final weights could then not be compared.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    return peft.get_peft_model(model, config) if lora else model


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--lora", action="store_true", help="train LoRA adapters, with activation checkpointing")
    flags = parser.parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    examples = []
    for pair in common.pairs(tokenizer, 64, 128):
        prompt, answer = tokenizer(list(pair)).input_ids
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

    trainer = transformers.Trainer(
        load_model(flags.lora),
        transformers.TrainingArguments(
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            activation_checkpointing=flags.lora,
            include_num_input_tokens_seen="non_padding",
            **hugging_face.arguments(flags),
        ),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples[8:],
        eval_dataset=examples[:8],
        callbacks=[hugging_face.EvaluateAndSave()],
    )
    trainer.train()
    common.finish(trainer.state.num_input_tokens_seen)


if __name__ == "__main__":
    main()
