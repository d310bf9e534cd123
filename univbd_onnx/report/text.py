"""Numbers and untrusted strings, as a report writes them."""


def printable(text: str) -> str:
    """With control characters spelled out, so that they cannot move the cursor, forge a line or break a format."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def p_text(value: float | None) -> str:
    return "-" if value is None else "<1e-12" if value < 1e-12 else f"{value:.0e}" if value < 1e-3 else f"{value:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
