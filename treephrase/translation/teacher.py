"""The teacher of distillation: a tuned model that translates a large text in shards, locally or on a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moses_integration.config.reader import MosesConfig
from moses_integration.decoder.model import list_unsupported_settings
from moses_integration.decoder.settings import SearchSettings
from moses_integration.runtime.executor import Workers
from moses_integration.runtime.jit import make_slices
from moses_integration.text.corpus import Corpus
from treephrase.io.atomic import write_blocks
from treephrase.model_directory import ModelFiles
from treephrase.neural.registry import remove_components, remove_rescoring
from treephrase.preordering.preorderer import Preorderer
from treephrase.progress import Progress
from treephrase.translation.decoder import ModelDecoder, open_decoder

SENTENCES_PER_SHARD = 1_000


@dataclass(frozen=True)
class Teacher:
    """An unfiltered model, which is loaded on first use, once per process.

    Attributes:
        config: The model's configuration, with its tuned weights.
        pop_limit: The cube pruning pop limit.
        rescore: Whether n-best lists are rescored.
        moses: A Moses executable, which searches only if the built-in decoder does not support the model.
        device: The device of the parser, if the model pre-orders by trees.
        threads: The number of threads per shard.
    """

    config: MosesConfig
    pop_limit: int
    rescore: bool
    moses: Path | None
    device: str
    threads: int

    @cached_property
    def _decoder(self) -> ModelDecoder:
        config = self.config if self.rescore else remove_rescoring(self.config)
        return open_decoder(config, self.moses if list_unsupported_settings(remove_components(config)) else None)

    @cached_property
    def _preorderer(self) -> Preorderer | None:
        files = ModelFiles(self.config).list_preorderer_files()
        return Preorderer.read(*files) if files else None

    def translate_shard(self, shard: tuple[Corpus, Corpus]) -> bytes:
        """Translate one shard.

        Args:
            shard: Its sentences in the model's case, and in their original case.

        Returns:
            The tokenised translations, one per line.
        """
        tokens, cased = shard
        text = self._preorderer(tokens, self.threads, cased, device=self.device) if self._preorderer else tokens
        lists = self._decoder.translate(text, SearchSettings(self.pop_limit), threads=self.threads)
        return lists.get_best_text().to_bytes()

    def write_translations(
        self, tokens: Corpus, cased: Corpus, output: Path, workers: Workers, progress: Progress
    ) -> None:
        """Translate a text shard by shard. Only the trees and hypotheses of the running shards are in memory.

        Args:
            tokens: The sentences in the model's case.
            cased: The same sentences in their original case.
            output: The file of tokenised translations to write.
            workers: Runs one job per shard. `CheckpointingWorkers` resume an interrupted call.
            progress: Receives progress updates.
        """
        shards = (
            (tokens[rows].prune_vocabulary(), cased[rows].prune_vocabulary())
            for rows in make_slices(len(tokens), SENTENCES_PER_SHARD)
        )

        def iter_translations() -> Iterator[bytes]:
            with progress.task("translate source text", len(tokens)) as advance:
                for lines in workers.map(self.translate_shard, shards, multithreaded=True):
                    advance(lines.count(b"\n"))
                    yield lines

        write_blocks(output, iter_translations())
