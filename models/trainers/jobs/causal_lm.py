"""Fine-tune distilgpt2 with `Trainer` to continue a prompt, which is left out of the loss."""

import peft
import transformers

from models.trainers.jobs import common, hugging_face

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--lora", action="store_true", help="train LoRA adapters")
    flags = parser.parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    if flags.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    examples = []
    for pair in common.halves():
        prompt, answer = tokenizer(list(pair)).input_ids
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**hugging_face.arguments(flags)),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples[8:],
        eval_dataset=examples[:8],
    )
    hugging_face.train(trainer)


if __name__ == "__main__":
    main()
