import pytest

from moses_integration.text.languages import parse_language_tag, resolve_language


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("fr FR fr-CA fr_FR fra fre fra_Latn", "fr"),
        ("tur tur_Latn", "tr"),
        ("bam", "bm"),
        ("cmn zho_Hant zh-TW", "zh"),
        ("arb_Arab", "ar"),
        ("iw heb", "he"),
        ("tl tgl fil", "tl"),
        ("ast", "ast"),
        ("xx", "xx"),
    ],
)
def test_resolve_language_returns_canonical_code(codes, expected):
    assert {resolve_language(code) for code in codes.split()} == {expected}


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("eng_Latn", "en"),
        ("srp_Latn", "sr-latn"),
        ("en_US", "en-us"),
        ("Deutsch", "de"),
        ("中文", "zh"),
        ("English (US)", "en-us"),
        ("English_GB", "en-gb"),
        ("English (United States)", "en-us"),
        ("Spanish (Spain)", "es-es"),
        ("Spanish - Mexico", "es-mx"),
        ("Español (México)", "es-mx"),
        ("Brazilian Portuguese", "pt-br"),
        ("Chinese (Traditional)", "zh-hant"),
        ("Spanish (proofread)", "es"),
        ("English is spoken", None),
        ("English is", None),
        ("Spanish, please", None),
        ("", None),
    ],
)
def test_parse_language_tag(label, expected):
    assert parse_language_tag(label) == expected
