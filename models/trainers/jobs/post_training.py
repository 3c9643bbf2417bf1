"""Fine-tune a language model with one of TRL's trainers, which checkpoint its layers by default."""

import itertools

import datasets
import transformers
import trl

from models.trainers.jobs import common, hugging_face

TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
}
BATCH = 4


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--trainer", choices=TRAINERS, default="sft")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    flags = parser.parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if flags.trainer == "sft":
        examples = [{"prompt": prompt, "completion": rest} for prompt, rest in common.halves()]
    else:
        neighbours = itertools.pairwise(common.halves())
        examples = [{"prompt": prompt, "chosen": own, "rejected": other} for (prompt, own), (_, other) in neighbours]

    trainer_class, config_class = TRAINERS[flags.trainer]
    trainer = trainer_class(
        flags.model,
        args=config_class(
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            model_init_kwargs={"dtype": "float32"},
            **hugging_face.arguments(flags),
        ),
        train_dataset=datasets.Dataset.from_list(examples[BATCH:]),
        eval_dataset=datasets.Dataset.from_list(examples[:BATCH]),
        processing_class=tokenizer,
    )
    hugging_face.train(trainer)


if __name__ == "__main__":
    main()
