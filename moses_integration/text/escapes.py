"""Tokens in Moses' files: they are delimited by spaces and tabs, and nine characters are escaped."""

import re

from moses_integration.runtime.escape_codes import ESCAPED_CHARACTERS, ESCAPES

_ESCAPE_CODE_PATTERN = re.compile("|".join(ESCAPED_CHARACTERS))


def escape(text: str) -> str:
    """Replace the special characters in `text` with Moses' escape codes."""
    for character, code in ESCAPES.items():
        text = text.replace(character, code)
    return text


def escape_minimally(word: str) -> str:
    """Escape `word` only if Moses could not parse it otherwise, for a model that was trained on unescaped text."""
    return escape(word) if "|" in word or (word.startswith("[") and word.endswith("]")) else word


def unescape(text: str) -> str:
    """Replace the escape codes in `text` with their characters, in a single pass."""
    return _ESCAPE_CODE_PATTERN.sub(lambda match: ESCAPED_CHARACTERS[match[0]], text) if "&" in text else text


def split_tokens(line: str) -> list[str]:
    """Split `line` at spaces and tabs only. Any other whitespace is part of a token."""
    return list(filter(None, line.replace("\t", " ").split(" ")))
