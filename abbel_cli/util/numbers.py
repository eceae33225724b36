"""Formats numbers for people, with enough digits that rounding does not change their meaning."""

_MOST_DECIMALS = 6
ROUNDING_ERROR = 1e-12


def percent(value: float, decimals: int = 1, sign: str = "") -> str:
    """Formats a share. Only all and none show as 100% and 0%."""
    while decimals < _MOST_DECIMALS and _is_rounded_to(abs(value) * 100, decimals, (0, 100)):
        decimals += 1
    return format(value, f"{sign}z.{decimals}%")


def number(value: float, decimals: int = 3, sign: str = "") -> str:
    """Formats a number. One that is too small for its decimals keeps two significant digits."""
    small = ROUNDING_ERROR < abs(value) < 10**-decimals * (10 if decimals > 2 else 1)
    return format(value, f"{sign}.2g" if small else f"{sign}z,.{decimals}f")


def _is_rounded_to(value: float, decimals: int, ends: tuple[int, ...]) -> bool:
    return any(round(value, decimals) == end and abs(value - end) > ROUNDING_ERROR for end in ends)
