"""Users' text inside generated code, where it must stay text."""

import re


def identifier(name: str) -> str:
    """`name` in letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"_u{ord(found[0]):x}", name)


def quoted(text: str, escape: str) -> str:
    """A string literal. Any byte but plain ASCII follows a backslash, in the format `escape`."""
    data = text.encode(errors="replace")
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:{escape}}" for byte in data) + '"'
