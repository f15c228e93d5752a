"""The parser files that are bundled with the package, and the encoder that the universal parser downloads."""

from importlib.util import find_spec
from os import PathLike, environ
from pathlib import Path

from parser.config import ENCODER_REVISIONS, UNIVERSAL_ENCODER

_MODEL_DIRECTORY = Path(__file__).parent / "models"
_ENCODER_VARIABLE = "TREEPHRASE_ENCODER"

CONSTITUENCY_LANGUAGES = ("en", "es", "fr")
MULTILINGUAL_LANGUAGES = ("cs", "da", "de", "el", "fi", "it", "lt", "lv", "nl", "pl", "pt", "ro", "sk", "sl", "sv")

UNIVERSAL_PARSER_PATH = _MODEL_DIRECTORY / "universal.safetensors"
_UNIVERSAL_PARSER_LANGUAGES = """
    af am ar as az be bg bn br bs ca cy eo et eu fa fy ga gd gl gu ha he hi hr hu hy id is ja jv ka kk km kn ko ku ky
    la lo mg mk ml mn mr ms my nb ne nn no om or pa ps ru sa sd si so sq sr su sw ta te th tl tr ug uk ur uz vi xh yi zh
"""

BUNDLED_PARSERS = {
    **{language: _MODEL_DIRECTORY / f"{language}.safetensors" for language in CONSTITUENCY_LANGUAGES},
    **dict.fromkeys(MULTILINGUAL_LANGUAGES, _MODEL_DIRECTORY / "multilingual.safetensors"),
    **dict.fromkeys([*_UNIVERSAL_PARSER_LANGUAGES.split(), "universal"], UNIVERSAL_PARSER_PATH),
}
"""The parser file for each language code, and for the name ``universal``."""


def find_parser_file(name: str | PathLike[str]) -> Path:
    """Return the file for `name`, which is a key of `BUNDLED_PARSERS` in any case, or a path.

    Raises:
        ValueError: There is no such file.
    """
    path = BUNDLED_PARSERS.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise ValueError(f"no parser {str(name)!r}: expected a language code such as de, or a file from train-parser")
    return path


def get_default_parser(language: str) -> Path | None:
    """Return the bundled parser for `language`, or None if there is none or its dependencies are not installed."""
    path = BUNDLED_PARSERS.get(language)
    return None if path == UNIVERSAL_PARSER_PATH and not find_spec("transformers") else path


def suggest_parser(*languages: str) -> str:
    """Return the suggested fix for an error message, when none of `languages` has a parser."""
    if any(language in BUNDLED_PARSERS and not get_default_parser(language) for language in languages):
        return "the universal parser needs the extra 'transformers': pip install '.[transformers]'"
    return "supply a parser with `source_parser`, or trees with `source_trees`"


def resolve_encoder_source(name: str) -> str:
    """Return where to load an encoder from that a parser file names and does not contain.

    Args:
        name: The encoder's name in the parser file, which is untrusted.

    Returns:
        The directory in ``TREEPHRASE_ENCODER``, or else `name`, which is then a key of `ENCODER_REVISIONS`.

    Raises:
        ValueError: The encoder has no pinned revision, or a local path of the same name would be loaded instead.
    """
    if directory := environ.get(_ENCODER_VARIABLE):
        return directory
    if name not in ENCODER_REVISIONS:
        raise ValueError(
            f"the parser file names the encoder {name!r}, but only {', '.join(ENCODER_REVISIONS)} is downloaded "
            f"automatically; if you trust that encoder, set {_ENCODER_VARIABLE} to a directory with a copy of it"
        )
    if Path(name).exists():
        raise ValueError(
            f"{Path(name).absolute()} shadows the encoder {name!r} of the Hugging Face hub; "
            f"change the working directory, or set {_ENCODER_VARIABLE} to that path to load it"
        )
    return name


def get_download_notice(path: Path) -> str | None:
    """Return a notice for the user if loading the parser file `path` may download its encoder, or else None."""
    if path != UNIVERSAL_PARSER_PATH or environ.get(_ENCODER_VARIABLE):
        return None
    return (
        f"the universal parser uses {UNIVERSAL_ENCODER}, which is downloaded from Hugging Face once (1.1 GB); "
        f"to use a local copy, set {_ENCODER_VARIABLE} to its directory"
    )
