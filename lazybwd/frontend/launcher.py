"""The command line of `python -m lazybwd`.

The launcher replaces itself with plain `python script.py`, so arguments, `__main__`, tracebacks, signals and the exit
status are the interpreter's own. lazybwd reaches that process the way it reaches its workers, through the environment:
see `_startup/sitecustomize.py`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from lazybwd.core.options import BACKENDS, NAMES, Options, closest_to

_STARTUP_DIRECTORY = Path(__file__).resolve().parent / "_startup"


def main(arguments: list[str]) -> NoReturn:
    settings, program = parse(arguments)
    # `execve` keeps the process id. Windows has to start a new process, whose id cannot be known here.
    settings["pid"] = os.getpid() if os.name == "posix" else None
    path = os.pathsep.join(filter(None, [str(_STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "LAZYBWD_LAUNCH": json.dumps(settings), "PYTHONPATH": path}
    command = [sys.executable, *_interpreter_flags(len(arguments)), *program]
    if os.name != "posix":
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def parse(arguments: list[str]) -> tuple[dict[str, object], list[str]]:
    """The settings that our flags give, and the interpreter's arguments that start the program."""
    parser, flags = _parser()
    # argparse must not see the program's arguments: it would read some as ours, and drop a "--".
    start = 0
    while start < len(arguments) and re.match(r"--.|-[^m-]", arguments[start]):
        flag, has_value, _ = arguments[start].partition("=")
        if flag not in flags:
            parser.error(f"Unknown flag {flag!r}. The closest valid one is {closest_to(flag, flags)!r}.")
        start += 1 if has_value or flags[flag].nargs == 0 else 2
    given = vars(parser.parse_args(arguments[:start]))
    program = arguments[start:]

    try:
        Options(**{name: value for name, value in given.items() if name in NAMES})
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    if program in ([], ["-m"], ["--"]):
        parser.error("Give a script to run, or -m and a module.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("lazybwd reaches the program through PYTHONPATH and site, which -E, -I and -S turn off.")
    return {"explain": given.pop("explain", False), "enable": given}, program


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.Action]]:
    parser = argparse.ArgumentParser(
        prog="python -m lazybwd",
        usage="%(prog)s [FLAGS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a Python program, and the workers it starts, with torch.compile routed to lazybwd.",
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    actions = [
        parser.add_argument("-h", "--help", action="help", help="show this help and exit"),
        parser.add_argument(
            "--explain", action="store_const", const="summary", help="print a report to stderr at exit"
        ),
        parser.add_argument("--details", dest="explain", action="store_const", const="details", help="print all of it"),
        parser.add_argument("--backend", choices=BACKENDS, help="lazybwd_eager is for debugging: it generates no code"),
        parser.add_argument("--default-only", action="store_true", help='leave alone compiles that name "inductor"'),
    ]
    for option in fields(Options):
        flag = "--" + option.name.replace("_", "-")
        kind: dict[str, Any] = {"type": _value, "metavar": "VALUE"}
        if option.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        actions.append(parser.add_argument(flag, help=f"the option {option.name} (default: {option.default})", **kind))
    return parser, {flag: action for action in actions for flag in action.option_strings}


def _value(text: str) -> int | bool | str:
    try:
        return int(text)
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text)


def _interpreter_flags(argument_count: int) -> list[str]:
    """What stood between `python` and `-m lazybwd`, which may also be spelled `-um lazybwd` or `-mlazybwd`."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - argument_count]
    for length in (1, 2):
        if match := re.fullmatch(r"-(\w*)mlazybwd", "".join(flags[-length:])):
            return flags[:-length] + ([f"-{match[1]}"] if match[1] else [])
    return []
