"""Decoder settings: the search parameters, and how each decoder handles the sections of a moses.ini.

The built-in decoder rejects every section that is not listed here, so none is ignored by accident. The command line
imports this module at startup, so it must not import numpy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from moses_integration.runtime.validation import ValidationError, validate_range
lazy from moses_integration.config.reader import MosesConfig

DEFAULT_POP_LIMIT = 600
MAX_POP_LIMIT = 1_000_000
MAX_N_BEST = 10_000

type XmlInputMode = Literal["exclusive", "inclusive", "constraint", "ignore", "pass-through"]
"""The values of Moses' ``[xml-input]``."""
XML_INPUT_MODES: tuple[XmlInputMode, ...] = get_args(XmlInputMode.__value__)
DEFAULT_XML_BRACKETS = ("<", ">")


@dataclass(frozen=True)
class SearchSettings:
    """The parameters of a search.

    Attributes:
        pop_limit: The maximum number of hypotheses that are scored for each stack.
        distortion_limit: The distortion limit, -1 for no limit, or None for the value in moses.ini.
        n_best: The maximum number of distinct translations of each sentence.

    Raises:
        ValidationError: If `pop_limit` or `n_best` is out of range.
    """

    pop_limit: int = DEFAULT_POP_LIMIT
    distortion_limit: int | None = None
    n_best: int = 1

    def __post_init__(self) -> None:
        validate_range("pop_limit", self.pop_limit, 1, MAX_POP_LIMIT)
        validate_range("n_best", self.n_best, 1, MAX_N_BEST)


DEFAULT_SEARCH = SearchSettings()

_IO_SECTIONS = {
    # Moses' input source and run mode.
    *("input-file", "start-translation-id", "show-weights", "version", "server", "daemon"),
    # The format of its standard output.
    *("report-all-factors", "output-factor-delimiter", "report-segmentation", "report-segmentation-enriched"),
    *("print-id", "print-passthrough", "print-alignment-info", "sort-word-alignment", "output-hypo-score"),
    *("recover-input-path", "print-all-derivations", "print-translation-option"),
    # Its n-best list.
    *("n-best-list", "labeled-n-best-list", "include-segmentation-in-n-best", "print-alignment-info-in-n-best"),
    *("report-all-factors-in-n-best", "print-passthrough-in-n-best", "n-best-trees"),
    # Its other output files, any of which can be standard output.
    *("translation-details", "tree-translation-details", "translation-all-details", "alignment-output-file"),
    *("output-unknowns", "output-word-graph", "lattice-samples", "output-search-graph", "output-search-graph-extended"),
    *("output-search-graph-slf", "output-search-graph-pb", "output-search-graph-hypergraph"),
}
"""These select files and formats, and change no translation."""

_MARKUP_SECTIONS = {"xml-input", "xml-brackets", "placeholder-factor", "continue-partial-translation"}
"""These make Moses interpret parts of its input as markup."""

_IMPLEMENTED_SECTIONS = {"mapping", "distortion-limit", "max-phrase-length", "xml-input", "xml-brackets"}
"""The last two are read by `XmlReader`, which converts markup to constraints before a decoder gets the text."""

_IGNORED_SECTIONS = {
    *_IO_SECTIONS,
    # Moses' search algorithm and pruning. The built-in decoder uses `SearchSettings` instead.
    *("search-algorithm", "stack", "s", "stack-diversity", "beam-threshold", "early-discarding-threshold"),
    *("cube-pruning-pop-limit", "cube-pruning-diversity", "cube-pruning-lazy-scoring"),
    *("cube-pruning-deterministic-search", "disable-discarding", "time-out", "segment-time-out"),
    *("max-trans-opt-per-coverage", "max-partial-trans-opt", "translation-option-threshold", "n-best-factor"),
    # Runtime options.
    *("threads", "verbose", "v", "description", "no-cache", "clean-lm-cache"),
    *("minphr-memory", "minlexr-memory"),
    # Obsolete sections that Moses ignores.
    *("ttable-limit", "use-persistent-cache", "persistent-cache-size"),
    # Parameters of modes that are rejected if they are enabled.
    *("mbr-size", "mbr-scale", "lmbr-p", "lmbr-r", "lmbr-thetas", "lmbr-map-weight", "lmbr-pruning-factor"),
    *("unknown-word-prefix", "unknown-word-suffix"),
}

_BOOLEAN_SECTIONS = {
    *("drop-unknown", "mark-unknown", "phrase-drop-allowed", "always-create-direct-transopt", "lmodel-oov-feature"),
    *("minimum-bayes-risk", "lminimum-bayes-risk", "consensus-decoding", "lattice-hypo-set"),
    *("monotone-at-punctuation", "early-distortion-cost"),
}
"""These have no effect if they are false, and are rejected otherwise."""

_SECTION_DEFAULTS = {
    "input-factors": "0",
    "output-factors": "0",
    "inputtype": "0",
    "decoding-graph-backoff": "0",
    "factor-delimiter": "|",
}
"""These have no effect if each of their lines has the default value, and are rejected otherwise."""


def iter_unsupported_sections(config: MosesConfig) -> Iterator[str]:
    """Yield a description of each section of `config` that changes Moses' output and is not implemented."""
    for name, lines in config.sections.items():
        if name in _BOOLEAN_SECTIONS:
            is_ignorable = not config.is_enabled(name)
        elif name in _SECTION_DEFAULTS:
            is_ignorable = set(lines) <= {_SECTION_DEFAULTS[name]}
        else:
            is_ignorable = name in _IGNORED_SECTIONS
        if not is_ignorable and name not in _IMPLEMENTED_SECTIONS:
            yield f"[{name}]"
    if not has_one_path_per_table(config):
        yield "a [mapping] other than one decoding path for each table"


def has_one_path_per_table(config: MosesConfig) -> bool:
    """Return whether the ``[mapping]`` of `config` gives each phrase table a decoding path of its own."""
    steps = [line.split() for line in config.sections.get("mapping", ["0 T 0"])]  # each is "path T table", or "T table"
    paths = {fields[0] if len(fields) == 3 else "0" for fields in steps}
    tables = sorted(fields[-1] for fields in steps)
    return len(paths) == len(steps) and tables == sorted(map(str, range(len(config.tables))))


def with_standard_io(config: MosesConfig) -> MosesConfig:
    """Return a configuration under which Moses reads plain tokens on standard input, and writes its default formats.

    Args:
        config: The user's configuration. The sections that affect the search are kept.

    Raises:
        ValidationError: If the model reads lattices, confusion networks or trees.
    """
    if input_type := config.get_integer("inputtype", 0):
        raise ValidationError(f"{config.name}: [inputtype] must be 0, since the input is plain text, got {input_type}")
    sections = {name: lines for name, lines in config.sections.items() if name not in _IO_SECTIONS | _MARKUP_SECTIONS}
    if "output-factors" in sections:  # the first is the surface form
        sections["output-factors"] = sections["output-factors"][:1]
    return replace(config, sections=sections)
