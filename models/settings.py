"""How a workload is run, and the flags that say so. Flags that PyTorch's `benchmarks/dynamo` has keep its names."""

import argparse
import ast
import re
from dataclasses import dataclass, field, fields
from typing import Any

DEBUG_BACKENDS = ("lazybwd_eager", "aot_eager", "eager")


@dataclass(frozen=True)
class Settings:
    backend: str = "lazybwd"
    options: dict[str, Any] = field(default_factory=dict)
    mode: str | None = None
    device: str = "cpu"
    batch_size: int | None = None
    amp: bool = False
    bfloat16: bool = False
    channels_last: bool = False
    dynamic_shapes: bool = False
    pretrained: bool = False
    repeat: int = 10
    compile_rounds: int = 2
    """With none, compiles are not timed, and the contenders share their caches."""
    warmup: int = 12
    timeout: float = 1200
    settling_steps: int | None = None
    """Of a training job that compiles after its first evaluation."""

    @property
    def stock(self) -> str:
        """The backend to compare with: like for like, so a debug backend meets the one without Inductor."""
        return "aot_eager" if self.backend in DEBUG_BACKENDS else "inductor"

    @property
    def flags(self) -> str:
        """What sets this run apart from a plain one, to label its rows."""
        switches = ("amp", "bfloat16", "channels_last", "dynamic_shapes", "pretrained")
        words = [name for name in switches if getattr(self, name)]
        words += [self.mode] if self.mode else []
        words += [f"batch_size={self.batch_size}"] if self.batch_size else []
        return " ".join(words + [f"{name}={value}" for name, value in self.options.items()])

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Settings":
        given = {f.name: getattr(flags, f.name) for f in fields(cls) if hasattr(flags, f.name)}
        return cls(**{**given, "options": dict(flags.options)})


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regex: {error}") from None


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def base_parser(command: str, description: str | None, backend: str = Settings.backend) -> argparse.ArgumentParser:
    """The flags that every command takes."""
    parser = argparse.ArgumentParser(prog=f"python -m {command}", description=description)
    add = parser.add_argument
    add("--backend", default=backend, help="the backend to test (%(default)s); debug backends meet aot_eager as stock")
    add(
        "--option",
        dest="options",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an entry of torch.compile's options, for the tested backend only",
    )
    add("--inductor-compile-mode", dest="mode", help="torch.compile's mode, for every compiled contender")
    add("-d", "--device", default=Settings.device, help="cpu (the default) or cuda")
    return parser


def add_process_flags(parser: argparse.ArgumentParser, repeat: int = Settings.repeat) -> None:
    """The flags of the commands that measure in child processes."""
    add = parser.add_argument
    add("-n", "--repeat", type=positive, default=repeat, help="timed rounds (%(default)s)")
    add("--warmup", type=positive, default=Settings.warmup, help="forwards to reach the steady plan (%(default)s)")
    add("--timeout", type=float, default=Settings.timeout, help="seconds each process may work (%(default)s)")


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--settling-steps", type=positive, help="a training job's steps before the timed ones, if it needs more"
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch-size", type=positive, help="instead of each workload's own")
    add("--channels-last", action="store_true", help="four-dimensional weights and inputs in channels_last")
    add("--dynamic-shapes", action="store_true", help="compile with dynamic=True")
    add("--pretrained", action="store_true", help="download weights, for the models that have published ones")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--amp", action="store_true", help="forward and loss under bfloat16 autocast")
    precision.add_argument("--bfloat16", action="store_true", help="weights and inputs in bfloat16")
