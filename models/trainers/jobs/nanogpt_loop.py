"""Train a small GPT from scratch in a loop like nanoGPT's, which holds its logits and accumulates gradients."""

import collections
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.suites.nanogpt import GPT
from models.trainers.jobs import common

VOCABULARY, LENGTH, BATCH, ACCUMULATION = 8192, 256, 4, 4


def word_ids() -> Tensor:
    words = re.findall(r"\w+|\S", " ".join(common.paragraphs()))
    ids = {word: rank for rank, (word, _) in enumerate(collections.Counter(words).most_common(VOCABULARY))}
    return torch.tensor([ids.get(word, VOCABULARY - 1) for word in words])


def get_batch(data: Tensor) -> tuple[Tensor, Tensor]:
    starts = torch.randint(len(data) - LENGTH, (BATCH,)).tolist()
    x = torch.stack([data[start : start + LENGTH] for start in starts])
    y = torch.stack([data[start + 1 : start + 1 + LENGTH] for start in starts])
    return x, y


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    torch.manual_seed(0)
    data = word_ids().to(flags.device)
    held_out, train = data[: len(data) // 10], data[len(data) // 10 :]
    autocast = torch.autocast(data.device.type, torch.bfloat16, enabled=flags.bf16)

    plain = GPT(layers=4, width=192, heads=3, vocabulary=VOCABULARY, length=LENGTH).to(flags.device)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1)
    model: Any = torch.compile(plain) if flags.compile else plain

    for step in range(1, flags.steps + 1):
        for _ in range(ACCUMULATION):
            with autocast:
                logits, loss = model(*get_batch(train))  # noqa: RUF059 (nanoGPT holds them until the next forward)
            (loss / ACCUMULATION).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

        if step in (common.FIRST_EVALUATION, flags.steps):
            model.eval()
            with torch.no_grad(), autocast:
                losses = [model(*get_batch(held_out))[1].item() for _ in range(2)]
            model.train()
            print(f"step {step}: training loss {loss.item():.4f}, held-out loss {sum(losses) / len(losses):.4f}")
            Path(flags.output).mkdir(parents=True, exist_ok=True)
            checkpoint = {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(checkpoint, Path(flags.output, "ckpt.pt"))
    common.finish(flags.steps * ACCUMULATION * BATCH * LENGTH)


if __name__ == "__main__":
    main()
