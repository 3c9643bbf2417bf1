"""Fine-tune distilgpt2 on prompts and completions with TRL's `SFTTrainer`, which checkpoints its layers by default."""

import datasets
import transformers
import trl

from models.trainers.jobs import causal_lm, common, hugging_face


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(causal_lm.MODEL)
    examples = [{"prompt": first, "completion": f" {second}"} for first, second in common.pairs(tokenizer, 64, 128)]

    trainer = trl.SFTTrainer(
        causal_lm.load_model(lora=False),
        trl.SFTConfig(
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            include_num_input_tokens_seen="non_padding",
            **hugging_face.arguments(flags),
        ),
        train_dataset=datasets.Dataset.from_list(examples[8:]),
        eval_dataset=datasets.Dataset.from_list(examples[:8]),
        processing_class=tokenizer,
        callbacks=[hugging_face.EvaluateAndSave()],
    )
    trainer.train()
    common.finish(trainer.state.num_input_tokens_seen)


if __name__ == "__main__":
    main()
