"""Go on pretraining DistilBERT with `Trainer`, on 15% of the tokens of padded batches."""

import transformers

from models.trainers.jobs import common, hugging_face

MODEL = "distilbert/distilbert-base-uncased"


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = [{"input_ids": tokenizer(text, truncation=True).input_ids} for text in common.texts()]

    trainer = transformers.Trainer(
        transformers.AutoModelForMaskedLM.from_pretrained(MODEL),
        transformers.TrainingArguments(**hugging_face.arguments(flags)),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
        train_dataset=examples[8:],
        eval_dataset=examples[:8],
    )
    hugging_face.train(trainer)


if __name__ == "__main__":
    main()
