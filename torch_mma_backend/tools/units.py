"""Numbers as a report words them."""


def amount(count: float) -> str:
    """Bytes, in decimal units, to three digits."""
    for unit in "B", "kB", "MB", "GB":
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def percent(share: float) -> str:
    """Never 0.0% for something, nor 100.0% for less than all."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def change(ours: int, theirs: int) -> str:
    """Ours, relative to theirs."""
    if ours == theirs:
        return "same"
    if theirs and (share := abs(ours - theirs) / theirs) < 0.0005:
        return "about the same"
    return f"{'+' if ours > theirs else '-'}{share:.1%}" if theirs else "more"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if abs(number) == 1 else plural or noun + 's'}"
