"""Language codes, tags and names, resolved by langcodes with the data of ISO 639 and the CLDR.

A code has two uses. As the user wrote it (`parse_language_code`), it is the suffix of file names and is stored with
a model. In canonical form (`resolve_language`), it selects token rules, parsers and metrics.

>>> parse_language_code("fra_Latn"), resolve_language("fra_Latn"), parse_language_tag("French (Canada)")
('fra', 'fr', 'fr-ca')
"""

import re
from collections.abc import Collection
from functools import cache, lru_cache
from typing import Literal

lazy import langcodes
lazy from language_data.names import load_trie, normalize_name  # type: ignore[import-untyped]
lazy from language_data.util import data_filename  # type: ignore[import-untyped]
lazy from marisa_trie import BytesTrie  # type: ignore[import-not-found]

from moses_integration.runtime.validation import ValidationError

_CODE_PATTERN = re.compile(r"([a-z]{2,3})([-_][a-z0-9]+)*")
_QUALIFIED_NAME_PATTERN = re.compile(r"(?P<language>.+?)(?:\s*[(\[,]|\s+[-–/]\s)\s*(?P<qualifier>.+?)[)\]]?")
_WITHDRAWN_CODES = frozenset({"in", "iw", "ji", "jw", "mo", "sh"})
_PREFERRED_CODES = {"fil": "tl"}
"""The code that parsers and corpora use, where it differs from the CLDR's."""


def parse_language_code(code: str) -> str:
    """Return the language subtag of a code in lower case, without resolving it.

    Args:
        code: A code with optional subtags, such as ``EN``, ``pt_BR`` or ``fra_Latn``.

    Returns:
        The first subtag, such as ``en``, ``pt`` or ``fra``.

    Raises:
        ValidationError: `code` does not have the form of a language code.
    """
    match = _CODE_PATTERN.fullmatch(code.strip().lower())
    if not match:
        raise ValidationError(f"{code!r} is not a language code; expected a code such as en, fra or pt-BR")
    return match[1]


def is_language_code(text: str) -> bool:
    """Test whether a string has the form of a language code.

    Args:
        text: Any string.

    Returns:
        Whether `parse_language_code` accepts `text`.
    """
    return bool(_CODE_PATTERN.fullmatch(text.strip().lower()))


def resolve_language(code: str) -> str:
    """Return the canonical code of a language, which has two letters if ISO 639-1 lists the language.

    Args:
        code: An ISO 639 code with optional subtags, such as ``fr-CA``, ``fre``, ``fra_Latn`` or ``cmn``.

    Returns:
        The code without subtags, such as ``fr`` or ``zh``. An unassigned code is returned unchanged.

    Raises:
        ValidationError: `code` does not have the form of a language code.
    """
    subtag = parse_language_code(code)
    if len(subtag) == 2 and subtag not in _WITHDRAWN_CODES:
        return subtag  # already canonical; importing langcodes would delay the first translated line
    resolved = langcodes.Language.get(subtag).prefer_macrolanguage().language or subtag
    return _PREFERRED_CODES.get(resolved, resolved)


def get_language_name(code: str) -> str:
    """Return the English name of a language.

    Args:
        code: A code that `resolve_language` accepts.

    Returns:
        A name such as ``French``.
    """
    return langcodes.Language.get(resolve_language(code)).language_name()


def has_two_letter_code(tag: str) -> bool:
    """Test whether ISO 639-1 lists a language. Many ordinary words are codes or names of the other languages.

    Args:
        tag: A result of `parse_language_tag`.

    Returns:
        Whether the language subtag is an assigned two-letter code.
    """
    subtag = tag.partition("-")[0]
    return len(subtag) == 2 and langcodes.tag_is_valid(subtag)


@lru_cache(maxsize=1024)
def parse_language_tag(label: str) -> str | None:
    """Convert the label under which a file or a user names a language to a canonical tag.

    Args:
        label: A code such as ``en_US`` or ``eng_Latn``, or a name in any language, such as ``Español`` or
            ``Spanish (Spain)``.

    Returns:
        A lower-case BCP 47 tag without the language's default script, such as ``en-us``, or None if `label` is
        neither a code nor a name.
    """
    label = label.strip().lower()
    if is_language_code(label):
        return _normalize_tag(label)
    if code := _find_code("language", label):
        return _normalize_tag(code.lower())
    match = _QUALIFIED_NAME_PATTERN.fullmatch(label) or re.fullmatch(r"(?P<language>\w+)[-_ ](?P<qualifier>\w+)", label)
    if not match or not (tag := parse_language_tag(match["language"])):
        return None
    qualifier = match["qualifier"]
    if re.fullmatch(r"[a-z]{2}|\d{3}", qualifier) and (match.re is _QUALIFIED_NAME_PATTERN or " " not in label):
        subtag: str | None = qualifier
    else:
        subtag = _find_code("script", qualifier) or _find_code("territory", qualifier)
    if subtag:
        return _normalize_tag(f"{tag}-{subtag.lower()}")
    return tag if label.endswith((")", "]")) else None  # a comment, as in "Spanish (proofread)"


def find_matching_tags(expected: str, available: Collection[str], other_tag: str) -> list[str]:
    """Select the tags that match best: the tag itself, else its varieties, else the broader language.

    Thus ``pt-br`` matches ``pt``, but never ``pt-pt``.

    Args:
        expected: The tag of one side of the corpus.
        available: The tags that a file has.
        other_tag: The tag of the other side, which is never selected as an inexact match.

    Returns:
        The best matches. More than one means that `expected` is ambiguous.
    """
    if expected in available:
        return [expected]
    candidates = [tag for tag in available if tag != other_tag]
    varieties = [tag for tag in candidates if tag.startswith(f"{expected}-")]
    return varieties or sorted((tag for tag in candidates if expected.startswith(f"{tag}-")), key=len)[-1:]


def _normalize_tag(code: str) -> str:
    """Return `code` with a canonical language subtag and region, and without the language's default script."""
    tag = "-".join([resolve_language(code), *re.split("[-_]", code)[1:]])
    if "-" not in tag:
        return tag
    try:
        language, _, subtags = langcodes.Language.get(tag).simplify_script().to_tag().lower().partition("-")
    except langcodes.LanguageTagError:
        return tag  # private subtags, as in en_formal_v2
    return "-".join(filter(None, [_PREFERRED_CODES.get(language, language), subtags]))


def _find_code(category: Literal["language", "script", "territory"], name: str) -> str | None:
    """Look up a whole name. `langcodes.find` also matches a prefix, and would accept "English is spoken"."""
    codes = _load_name_index(category).get(normalize_name(name))
    return codes[0].decode() if codes else None


@cache
def _load_name_index(category: str) -> BytesTrie:
    """Load the map from names in all languages to the codes of `category`."""
    return load_trie(data_filename(f"trie/und/name_to_{category}.marisa"))
