"""The flags and the text that the jobs share."""

import argparse
import itertools
import json
import re
from pydoc_data.topics import topics
from typing import Any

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


def pairs(tokenizer: Any, shortest: int, longest: int) -> list[tuple[str, str]]:
    """Each paragraph with the next, if together they have so many tokens."""
    neighbours = itertools.pairwise(paragraphs())
    return [pair for pair in neighbours if shortest <= len(tokenizer(" ".join(pair)).input_ids) <= longest]


def finish(trained: int) -> None:
    """`trained` counts the tokens or samples of all the steps."""
    print(json.dumps({"trained": trained}))
