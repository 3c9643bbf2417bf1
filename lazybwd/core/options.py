"""Our options, and how they are told apart from Inductor's in torch.compile's one `options` dict."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from typing_extensions import TypedDict

BACKENDS = ("lazybwd", "lazybwd_eager")


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options`, for `**options: Unpack[OptionKeywords]`."""

    max_variants: int
    unused_gradients: Literal["none", "zeros"]
    keep_inputs: bool | Literal["auto"]
    repartition: bool
    fuse_accumulation: bool
    stages: bool
    defer_outputs: bool
    chunk_loss: bool
    skip_rows: bool
    skip_padding: bool
    announce_compiles: bool


@dataclass(frozen=True)
class Options:
    max_variants: int = 8
    unused_gradients: Literal["none", "zeros"] = "none"
    keep_inputs: bool | Literal["auto"] = "auto"
    repartition: bool = True
    fuse_accumulation: bool = True
    stages: bool = True
    defer_outputs: bool = True
    chunk_loss: bool = True
    skip_rows: bool = True
    skip_padding: bool = False
    announce_compiles: bool = True

    def __post_init__(self) -> None:
        if type(self.max_variants) is not int:
            raise TypeError(f"Option 'max_variants' must be an int, not {self.max_variants!r}.")
        if self.max_variants < 1:
            raise ValueError(f"Option 'max_variants' must be at least 1, not {self.max_variants}.")
        _check_choice("unused_gradients", self.unused_gradients, ("none", "zeros"))
        _check_choice("keep_inputs", self.keep_inputs, ("auto", True, False))
        for name in (field.name for field in fields(self) if field.type is bool):
            _check_choice(name, getattr(self, name), (True, False))
        if self.skip_padding and not self.skip_rows:
            raise ValueError("Option 'skip_padding' cannot be on while 'skip_rows' is off.")


NAMES = tuple(field.name for field in fields(Options))


def ours_among(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of our options that were given, unchecked, under their own names."""
    return {name: value for spelled, value in given.items() if (name := _name_of(spelled)) in NAMES}


def split_options(given: Mapping[str, Any], inductor_names: Collection[str]) -> tuple[Options, dict[str, Any]]:
    """Our options, and the rest for Inductor. A name that neither knows is an error."""
    ours, theirs = {}, {}
    for spelled, value in given.items():
        name = _name_of(spelled)
        if name in NAMES:
            ours[name] = value
        elif name in inductor_names:
            theirs[name] = value
        else:
            closest = closest_to(name, [*NAMES, *inductor_names])
            raise ValueError(f"Unknown option {spelled!r}. The closest valid one is {closest!r}.")
    return Options(**ours), theirs


def _name_of(spelled: object) -> str:
    return str(spelled).replace("-", "_")


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        spelled = {str(choice).lower(): choice for choice in choices}
        closest = spelled[closest_to(str(value).lower(), list(spelled))]
        raise ValueError(f"Option {name!r} must be one of {choices}, not {value!r}. The closest is {closest!r}.")


def closest_to(word: str, candidates: Collection[str]) -> str:
    return difflib.get_close_matches(word, candidates, n=1, cutoff=0)[0]
