"""Distil GPT-2 into distilgpt2 with a subclass of `Trainer`, on 2,048 tokens of running text a step."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers

from models.trainers.jobs import common, hugging_face

TEACHER, STUDENT = "openai-community/gpt2", "distilbert/distilgpt2"
LENGTH, TEMPERATURE = 256, 2.0


class Distiller(transformers.Trainer):
    teacher: Any

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(**inputs)
        with torch.no_grad(), self.accelerator.autocast():
            targets = F.softmax(self.teacher(**inputs).logits / TEMPERATURE, dim=-1)
        predictions = F.log_softmax(outputs.logits / TEMPERATURE, dim=-1)
        loss = F.kl_div(predictions, targets, reduction="batchmean") * TEMPERATURE**2 / LENGTH
        return (loss, outputs) if return_outputs else loss


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT)
    ids = tokenizer("\n".join(common.paragraphs() + common.texts()), verbose=False, return_tensors="pt").input_ids[0]
    examples = [{"input_ids": block, "attention_mask": torch.ones_like(block)} for block in ids.split(LENGTH)[:-1]]

    trainer = Distiller(
        transformers.AutoModelForCausalLM.from_pretrained(STUDENT),
        transformers.TrainingArguments(prediction_loss_only=True, **hugging_face.arguments(flags)),
        train_dataset=examples[2:],
        eval_dataset=examples[:2],
    )
    teacher = transformers.AutoModelForCausalLM.from_pretrained(TEACHER).to(flags.device)
    trainer.teacher = torch.compile(teacher) if flags.compile else teacher
    hugging_face.train(trainer)


if __name__ == "__main__":
    main()
