"""Normalisation of typographic variants, and detection of placeholders.

Each variant of a quotation mark, hyphen, dash, ellipsis or ligature has one normalised form, which parsers and phrase
tables see. A placeholder is non-linguistic text: a URL, an e-mail address, a markup tag or a format specifier. It is
one token, and is copied to the translation.
"""

import unicodedata

import regex

DOUBLE_QUOTES = "“”„‟«»″"
SINGLE_QUOTES = "‘’‚‛‹›′ʼ"
_HYPHENS = "\u2010\u2011\u2212"
_DASHES = "\u2012–—―"
_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
INVISIBLE_CHARACTERS = "\u00ad\u200b\u200e\u200f\u2060\ufeff"
"""The common invisible characters. `Normalizer` removes all of Unicode's default-ignorable characters."""

NORMALIZED_FORMS = {
    **dict.fromkeys(DOUBLE_QUOTES, '"'),
    **dict.fromkeys(SINGLE_QUOTES, "'"),
    **dict.fromkeys(_HYPHENS + _DASHES, "-"),
    **{ligature: unicodedata.normalize("NFKC", ligature) for ligature in _LIGATURES},
    "…": "...",
}

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

_WORD_DIVIDER = regex.compile(rf"(?<=[{UNSPACED_SCRIPTS}])\u200b")
_SOFT_HYPHEN_AS_DASH = regex.compile(r"(?<=\s)\u00ad(?=\s)")  # common in text that was converted from Latin-1
_IGNORABLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cc}--\s\x1c-\x1f]", regex.V1)
# Joiners and variation selectors are part of the spelling of emoji, and of Persian and Indic words.
_SIGNIFICANT_IGNORABLE = regex.compile(
    r"(?<=[\p{L}\p{M}\p{Extended_Pictographic}\p{Emoji_Modifier}\U000e0020-\U000e007e--\p{Latin}\p{Greek}\p{Cyrillic}])"
    r"[\u200c\u200d\p{Variation_Selector}\U000e0020-\U000e007f]",
    regex.V1,
)
_ACCENT_AS_APOSTROPHE = regex.compile(r"(?<=\p{L})[´`](?=\p{L})")

PLACEHOLDER_SPACE = "␣"
"""Replaces a space inside a placeholder, so that the placeholder remains one token."""

_URL_ELEMENT = r"""(?:[^\s<>"()\[\]{}]|\([^\s<>"()]{0,200}\)|\{\w{1,50}\})"""
_NO_FINAL_PUNCTUATION = r"(?<![.,;:!?'…。，、])"
_URL = rf"(?i:(?:https?|s?ftp|file)://|www\.(?=\w)|mailto:(?=\w)){_URL_ELEMENT}+{_NO_FINAL_PUNCTUATION}"
_HOST_AND_PATH = rf"(?:[a-z0-9-]{{1,63}}+\.){{1,5}}[a-z]{{2,6}}/{_URL_ELEMENT}*{_NO_FINAL_PUNCTUATION}"
_EMAIL = r"\w[\w.+-]{0,63}+@(?:[\w-]{1,63}+\.){1,8}\p{L}{2,63}\b"
_HANDLE_OR_HASHTAG = r"(?<!\w)[@#]\p{L}\w*"
_ATTRIBUTE = r"""\s+[\w:.-]+=(?:"[^"<>]*"|'[^'<>]*'|[^\s"'<>]+?)"""
_TAG = rf"</?[A-Za-z][\w:.-]*(?:{_ATTRIBUTE}(?:\s+[a-z]+(?!\S*=))*)*\s*/?>|</?\d{{1,3}}/?>"
_BRACE_FIELD = r"\{\{\s?[\w.$-]{1,100}\s?\}\}|[$%]?\{[\w.:!,<>^$-]{0,100}\}"
_PRINTF = r"(?<!\d)%(?:\d+\$|\(\w+\))?[-+#0]?\d*(?:\.\d+)?(?:l{0,2}[sdifux]\b|@)|(?<!\w)%\w+%"
_UNDERSCORE_FIELD = r"__\w+?__(?!\w)"

PLACEHOLDER_PATTERN = "|".join(
    [_URL, _EMAIL, _HOST_AND_PATH, _HANDLE_OR_HASHTAG, _TAG, _BRACE_FIELD, _PRINTF, _UNDERSCORE_FIELD]
)
PLACEHOLDER_PREFILTER = regex.compile(r"[/@#<{%]|__|(?i:www\.|mailto:)")
"""A fast necessary condition: text without a match contains no placeholder."""
SPACED_PLACEHOLDER_PREFILTER = regex.compile(r"<|\{\{")
"""The same for a placeholder that can contain a space."""

_PLACEHOLDER_REGEX = regex.compile(PLACEHOLDER_PATTERN)


class Normalizer:
    """Replaces typographic variants with their normalised forms."""

    def __init__(self, preserved: str = "") -> None:
        """Create a normaliser for all variants except the characters `preserved`, which a model has as tokens."""
        self._preserved = preserved
        forms = {variant: form for variant, form in NORMALIZED_FORMS.items() if variant not in preserved}
        self._full_table = str.maketrans(forms)
        self._same_length_table = str.maketrans(
            {variant: form for variant, form in forms.items() if len(form) == 1 and variant not in _DASHES}
        )

    def remove_invisible(self, line: str) -> str:
        """Return `line` in NFC and without invisible characters, except those that affect how a word is rendered."""
        if line.isascii() and line.isprintable():
            return line
        if _IGNORABLE.search(line):
            if "\u00ad" not in self._preserved:
                line = _SOFT_HYPHEN_AS_DASH.sub("-", line)
            line = _IGNORABLE.sub(self._replace_ignorable, _WORD_DIVIDER.sub(" ", line))
        return unicodedata.normalize("NFC", line)

    def _replace_ignorable(self, match: regex.Match[str]) -> str:
        """Return the invisible character `match` if it must be kept, or else the empty string."""
        is_kept = match[0] in self._preserved or _SIGNIFICANT_IGNORABLE.match(match.string, match.start())
        return match[0] if is_kept else ""

    def normalize_for_splitting(self, line: str) -> str:
        """Normalise quotation marks and hyphens without changing any character offset.

        Args:
            line: A result of `remove_invisible`.

        Returns:
            A string of the same length. Dashes are not replaced, so that they still separate words.
        """
        if "´" not in self._preserved and ("´" in line or "`" in line):
            line = _ACCENT_AS_APOSTROPHE.sub("'", line)
        return line if line.isascii() else line.translate(self._same_length_table)

    def normalize_token(self, token: str) -> str:
        """Replace all typographic variants in `token`."""
        return token if token.isascii() else token.translate(self._full_table)


def is_placeholder(token: str) -> bool:
    """Test whether the whole of `token` is a placeholder."""
    return bool(
        PLACEHOLDER_PREFILTER.search(token) and _PLACEHOLDER_REGEX.fullmatch(token.replace(PLACEHOLDER_SPACE, " "))
    )
