"""Go on pretraining DistilBERT with `Trainer`, on 15% of the tokens of padded batches."""

import transformers

from models.trainers.jobs import common, hugging_face

MODEL = "distilbert/distilbert-base-uncased"


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = [{"input_ids": tokenizer(" ".join(pair)).input_ids} for pair in common.pairs(tokenizer, 64, 128)]

    trainer = transformers.Trainer(
        # Compiled dropout draws other masks than eager's, and the final weights could then not be compared.
        transformers.AutoModelForMaskedLM.from_pretrained(MODEL, dropout=0.0, attention_dropout=0.0),
        transformers.TrainingArguments(include_num_input_tokens_seen="non_padding", **hugging_face.arguments(flags)),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
        train_dataset=examples[16:],
        eval_dataset=examples[:16],
        callbacks=[hugging_face.EvaluateAndSave()],
    )
    trainer.train()
    common.finish(trainer.state.num_input_tokens_seen)


if __name__ == "__main__":
    main()
