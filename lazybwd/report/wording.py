"""Numbers and lists in words."""

_NAMES_SHOWN = 6


def listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def size(amount: float) -> str:
    return _scaled(amount, 1024, ("B", "KiB", "MiB", "GiB"))


def flops(amount: float) -> str:
    return _scaled(amount, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def _scaled(amount: float, base: int, units: tuple[str, ...]) -> str:
    power = next((power for power in range(len(units)) if abs(amount) < base ** (power + 1)), len(units) - 1)
    return f"{amount / base**power:.{1 if power else 0}f} {units[power]}"
