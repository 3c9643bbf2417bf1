"""Fine-tune all-MiniLM-L6-v2 with sentence-transformers, to find the paragraph that follows another."""

import itertools

import datasets
import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from models.trainers.jobs import common, hugging_face

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    model = sentence_transformers.SentenceTransformer(MODEL, device=flags.device)
    examples = [{"anchor": first, "positive": second} for first, second in itertools.pairwise(common.paragraphs())]

    trainer = sentence_transformers.SentenceTransformerTrainer(
        model,
        sentence_transformers.SentenceTransformerTrainingArguments(**hugging_face.arguments(flags)),
        train_dataset=datasets.Dataset.from_list(examples[8:]),
        eval_dataset=datasets.Dataset.from_list(examples[:8]),
        loss=MultipleNegativesRankingLoss(model),
    )
    hugging_face.train(trainer)


if __name__ == "__main__":
    main()
