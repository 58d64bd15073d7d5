"""Sizes as people read them."""

MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1024, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} bytes"
