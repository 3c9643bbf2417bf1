"""Fine-tune all-MiniLM-L6-v2 with sentence-transformers, to find the paragraph that follows another."""

import datasets
import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from models.trainers.jobs import common, hugging_face

MODEL, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 8


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    # Compiled dropout draws other masks than eager's, and the final weights could then not be compared.
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = sentence_transformers.SentenceTransformer(MODEL, device=flags.device, config_kwargs=no_dropout)
    examples = [{"anchor": first, "positive": second} for first, second in common.pairs(model.tokenizer, 64, 128)]

    trainer = sentence_transformers.SentenceTransformerTrainer(
        model,
        sentence_transformers.SentenceTransformerTrainingArguments(
            per_device_train_batch_size=BATCH, dataloader_drop_last=True, **hugging_face.arguments(flags)
        ),
        train_dataset=datasets.Dataset.from_list(examples[16:]),
        eval_dataset=datasets.Dataset.from_list(examples[:16]),
        loss=MultipleNegativesRankingLoss(model),
        callbacks=[hugging_face.EvaluateAndSave()],
    )
    trainer.train()
    common.finish(flags.steps * BATCH)


if __name__ == "__main__":
    main()
