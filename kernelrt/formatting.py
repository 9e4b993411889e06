"""Formats quantities for messages and tables."""


def format_byte_count(byte_count: float) -> str:
    """Return `byte_count` with a binary unit, such as "12.34 MiB"."""
    power = min(max(int(byte_count).bit_length() - 1, 0) // 10, 4)
    return f"{byte_count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_duration(seconds: float) -> str:
    """Return `seconds` with a unit, such as "1.23 ms"."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 1}f} {unit}"
