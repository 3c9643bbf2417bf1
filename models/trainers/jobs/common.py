"""The flags and the text that the jobs share."""

import argparse
import json
import random
import re
from pydoc_data.topics import topics

FIRST_EVALUATION = 4
"""A job evaluates and writes a checkpoint after this step, and after its last."""


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--compile", action="store_true", help="use torch.compile")
    result.add_argument("--steps", type=int, default=20, help="of the optimiser (%(default)s)")
    result.add_argument("--output", default="results/checkpoints", help="the folder for checkpoints (%(default)s)")
    result.add_argument("--bf16", action="store_true", help="train under bfloat16 autocast")
    result.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    return result


def paragraphs() -> list[str]:
    """The prose of Python's language reference, which every installation has."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    return list(dict.fromkeys(" ".join(block.split()) for block in blocks if re.match(r"[A-Z].* .*\n\w", block)))


def texts() -> list[str]:
    """The paragraphs at their natural lengths, in an order that is the same in every process."""
    return random.Random(0).sample(found := paragraphs(), len(found))


def halves() -> list[tuple[str, str]]:
    """Each text as a prompt and its completion."""
    found = []
    for words in map(str.split, texts()):
        middle = len(words) // 2
        found.append((" ".join(words[:middle]), " " + " ".join(words[middle:])))
    return found


def finish(trained: int, padding: float | None = None) -> None:
    """`trained` counts the tokens or samples of all the steps, and `padding` is the share of their batches."""
    print(json.dumps({"trained": trained} | ({} if padding is None else {"padding": padding})))
