"""The escape codes of special characters in Moses' files. Phrase hashes are computed on the unescaped text."""

ESCAPES = {
    "&": "&amp;",
    "|": "&#124;",
    "<": "&lt;",
    ">": "&gt;",
    "'": "&apos;",
    '"': "&quot;",
    "[": "&#91;",
    "]": "&#93;",
    "\r": "&#13;",  # not a Moses escape, but KenLM and line splitting would break a word at a CR
}
"""The code that is written for each character. The ampersand is first, so the codes can be applied in this order."""

_LEGACY_CODES = {"&bar;": "|", "&bra;": "[", "&ket;": "]"}

ESCAPED_CHARACTERS = {code: character for character, code in ESCAPES.items()} | _LEGACY_CODES
"""The character for each code that is accepted on input."""
