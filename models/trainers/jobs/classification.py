"""Fine-tune DistilBERT with `Trainer`, to tell whether a paragraph speaks of classes."""

import transformers

from models.trainers.jobs import common, hugging_face

MODEL = "distilbert/distilbert-base-uncased"


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = [{**tokenizer(text, truncation=True), "label": int("class" in text)} for text in common.texts()]

    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(MODEL),
        transformers.TrainingArguments(**hugging_face.arguments(flags)),
        processing_class=tokenizer,
        train_dataset=examples[8:],
        eval_dataset=examples[:8],
    )
    hugging_face.train(trainer)


if __name__ == "__main__":
    main()
