"""The small model that Moses trained on the sample corpus; see fixtures/README.md."""

import tarfile

from tests.conftest import ROOT

REORDERING_TYPES = [
    f"{model_type}-{suffix}"
    for model_type in ("hier", "phrase", "wbe")
    for suffix in (
        *("leftright-forward-fe", "monotonicity-backward-fe", "msd-bidirectional-fe"),
        *("mslr-bidirectional-f", "mslr-bidirectional-fe"),
    )
]


def unpack_moses_model(directory):
    with tarfile.open(ROOT / "tests" / "fixtures" / "moses-model.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
    return directory


def get_corpus_paths(directory):
    return directory / "corpus.en", directory / "corpus.es", directory / "links"
