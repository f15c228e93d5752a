"""A parser file must not make transformers import or download anything but a pinned encoder."""

import json

import pytest
import tokenizers
import torch
import transformers

from parser.bundled_models import UNIVERSAL_PARSER_PATH
from parser.config import ENCODER_REVISIONS, PRESETS, UNIVERSAL_ENCODER
from parser.modules.pretrained import PretrainedEncoder
from parser.modules.vocabulary import ParserVocabulary
from parser.network import ParserNetwork
from parser.serialization import dump_network, load_network
from parser.trees.bracket_reader import read_tree_batch
from tests.helpers import TINY_ARCHITECTURE, TOY_TREES

ENCODER_SIZES = {
    "vocab_size": 8,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
}
UNSAFE_CONFIG = {
    "attn_implementation": "example/kernel",
    "experts_implementation": "example/kernel",
    "auto_map": {"AutoModel": "example.Model"},
    "quantization_config": {"quant_method": "example"},
    "per_layer_config": {"0": {"attn_implementation": "example/kernel"}},
}


@pytest.fixture(autouse=True)
def forbid_network_access(monkeypatch):
    monkeypatch.delenv("TREEPHRASE_ENCODER", raising=False)
    for name in ("socket.getaddrinfo", "socket.socket.connect"):
        monkeypatch.setattr(name, lambda *arguments, **_: pytest.fail(f"network access: {arguments}"))


def build_encoder(config):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "we": 1, "see": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    description = {"tokenizer": tokenizer.to_str(), "before": [3], "after": [4], "unknown": 0}
    description["config"] = json.loads(config.to_json_string(use_diff=False))
    return PretrainedEncoder(transformers.AutoModel.from_config(config), description, fine_tune=False).eval()


def dump_parser(encoder, with_encoder=True):
    preset = PRESETS["fast"].with_overrides(**TINY_ARCHITECTURE, encoder="example/encoder")
    vocabulary = ParserVocabulary.from_trees(list(read_tree_batch(TOY_TREES.encode())), preset.architecture)
    return dump_network(ParserNetwork(preset, vocabulary, "en", encoder), with_encoder=with_encoder)


def assert_safe_config(config):
    assert config._attn_implementation in ("sdpa", "eager")
    assert "example" not in repr(vars(config))


def test_unsafe_config_keys_in_parser_file_are_dropped(write):
    encoder = build_encoder(transformers.BertConfig(**ENCODER_SIZES))
    encoder.description["config"] |= UNSAFE_CONFIG
    assert_safe_config(load_network(write("parser", dump_parser(encoder)), "cpu").encoder.pretrained.model.config)


def test_unsafe_config_keys_in_encoder_directory_are_dropped(write):
    directory = write("bert/vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]).parent
    transformers.BertModel(transformers.BertConfig(**ENCODER_SIZES)).save_pretrained(directory)
    write("bert/config.json", json.dumps({"model_type": "bert", **ENCODER_SIZES, **UNSAFE_CONFIG}))
    config = PretrainedEncoder.from_pretrained(str(directory), fine_tune=False).model.config
    config.name_or_path = ""
    assert_safe_config(config)


@pytest.mark.parametrize("model_type", ["yoso", "timm_backbone", "encoder-decoder", None])
def test_model_type_outside_allow_list_is_rejected(write, model_type):
    encoder = build_encoder(transformers.BertConfig(**ENCODER_SIZES))
    encoder.description["config"]["model_type"] = model_type
    with pytest.raises(ValueError, match=f"unsupported encoder model_type {model_type!r}"):
        load_network(write("parser", dump_parser(encoder)), "cpu")


def test_undeclared_hyperparameters_are_kept():
    undeclared = {"position_buckets": 4, "share_att_key": True, "norm_rel_ebd": "layer_norm", "conv_kernel_size": 3}
    config = transformers.DebertaV2Config(
        **ENCODER_SIZES, **undeclared, relative_attention=True, pos_att_type="p2c|c2p"
    )
    original = build_encoder(config)
    rebuilt = PretrainedEncoder.from_description(original.description, fine_tune=False).eval()
    rebuilt.load_state_dict(original.state_dict())
    torch.testing.assert_close(rebuilt([["we", "see"] * 4]), original([["we", "see"] * 4]))


def test_unpinned_encoder_is_not_downloaded(write):
    content = dump_parser(build_encoder(transformers.BertConfig(**ENCODER_SIZES)), with_encoder=False)
    with pytest.raises(ValueError, match="names the encoder 'example/encoder'"):
        load_network(write("parser", content), "cpu")


def test_working_directory_cannot_shadow_pinned_encoder(monkeypatch, tmp_path):
    (tmp_path / UNIVERSAL_ENCODER).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="shadows the encoder"):
        load_network(UNIVERSAL_PARSER_PATH, "cpu")


def test_universal_encoder_is_requested_at_pinned_revision(monkeypatch):
    revisions = []

    def mock_loader(owner, method_name, result):
        def load(name, revision, **options):
            revisions.append(revision)
            if isinstance(result, Exception):
                raise result
            return result

        monkeypatch.setattr(owner, method_name, load)

    mock_loader(transformers.PreTrainedConfig, "get_config_dict", ({"model_type": "xlm-roberta"}, {}))
    mock_loader(transformers.AutoTokenizer, "from_pretrained", None)
    mock_loader(transformers.AutoModel, "from_pretrained", OSError("offline"))
    with pytest.raises(ValueError, match="offline"):
        load_network(UNIVERSAL_PARSER_PATH, "cpu")
    assert revisions == [ENCODER_REVISIONS[UNIVERSAL_ENCODER]] * 3
