"""A plain training loop, for the commands that train rather than only time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from tqdm import trange

from models import compiler
from models.contenders import Contender, backend_of


@dataclass(frozen=True)
class Training:
    losses: list[float]
    counts: dict[str, int]


def title(runner: Contender) -> str:
    backend = backend_of(runner.role, runner.settings)
    return {"eager": "eager", "stock": f"stock {backend}"}.get(runner.role, backend)


def train(runner: Contender, steps: int, make_optimiser: Callable[..., torch.optim.Optimizer]) -> Training:
    optimiser = make_optimiser(runner.task.model.parameters())
    before, losses = compiler.counts(), []
    with compiler.own_dynamo_state(), trange(steps, desc=f"{title(runner):>16}", unit="step") as progress:
        for _ in progress:
            shares = []
            for micro_batch in runner.micro_batches:
                loss = runner.forward(micro_batch)
                runner.backward(loss)
                shares.append(loss.item())
            optimiser.step()
            runner.finish()
            losses.append(sum(shares))
            progress.set_postfix(loss=f"{losses[-1]:.4f}")
    return Training(losses, compiler.counts_since(before))
