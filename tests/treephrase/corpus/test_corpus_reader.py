"""Reading parallel corpora from tables, TMX and WMT test sets."""

import gzip
import io
import tarfile
import zipfile

import pytest

from moses_integration.runtime.io import read_lines
from treephrase.corpus.reader import read_parallel_text, read_segments
from treephrase.corpus.wmt import parse_text_variants

PAIRS = [("Yes, I agree.", "Sí, de acuerdo."), ("It is late.", "Es tarde.")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
REVERSED_TSV = "".join(f"{target}\t{source}\n" for source, target in PAIRS)
TSV_WITH_IDS = "".join(f"{index}\t{source}\t{index}0\t{target}\n" for index, (source, target) in enumerate(PAIRS))
CSV = '"Yes, I agree.","Sí, de acuerdo."\nIt is late.,Es tarde.\n'


def read_pairs(path, languages=("en", "es"), columns=(), target=None):
    return list(zip(*read_parallel_text(path, target, languages, columns).sides, strict=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            ("a.tsv", f"{header}\n{TSV}")
            for header in (
                "English\tSpanish",
                "source\ttarget",
                "en-US\tes_ES",
                "English (US)\tEspañol",
                "Source text\tTranslation",
                "eng\tspa",
                "text_en\ttext_es",
                "English\tSpanisch",
                "My corpus\t\n\nEN\tES",
            )
        ),
        ("a.tsv", f"es-ES\ten-US\n{REVERSED_TSV}"),
        ("a.tsv", f"tgt\tsrc\n{REVERSED_TSV}"),
        ("a.tsv", f"id\tEnglish\tother id\tSpanish\n{TSV_WITH_IDS}"),
        ("a.txt", CSV.replace('","', '"\t"').replace(".,", ".\t")),
        ("a.txt", TSV.replace("\t", " ||| ")),
        ("a.csv", CSV),
        ("a.CSV", f"\ufeffen,es\n{CSV}".replace("\n", "\r\n")),
        ("a.csv", TSV.replace("\t", ";")),
        ("a.csv", "sep=|\n" + TSV.replace("\t", "|")),
        ("a.csv", CSV.replace("It is late.", '"It is\nlate."')),
        ("a.tsv", TSV.replace("It is late.", '"It is\nlate."')),
        ("a.csv.gz", gzip.compress(CSV.encode())),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_table_dialects_give_same_pairs(write, name, content):
    assert read_pairs(write(name, content)) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Yes, I agree."', '"Sí, de acuerdo."'), ("Well, no.", "Pues no.")],
        [('"Yes."', '"Sí."'), ("No.", "No.")],
        [('"It is late.', '"Es tarde.'), ('We go."', 'Vamos."')],
        [("in", "en"), ("is", "es")],
        [("English is spoken", "Se habla inglés"), ("a ||| b", "a ||| b")],
    ],
)
def test_tsv_keeps_literal_quotes_and_header_like_rows(write, pairs):
    assert read_pairs(write("a.tsv", map("\t".join, pairs))) == pairs


def test_columns_are_selected_by_number_or_heading(write):
    assert read_pairs(write("tatoeba.tsv", TSV_WITH_IDS), columns=[2, 4]) == PAIRS
    with_header = write("headed.tsv", f"id\tEnglish\tn\tProofread\n{TSV_WITH_IDS}")
    assert (
        read_pairs(with_header, columns=["2", "4"])
        == read_pairs(with_header, columns=["english", "Proofread"])
        == PAIRS
    )
    varieties = write("varieties.tsv", "en-GB\ten-US\tes\nlorry\ttruck\tcamión\n")
    assert read_pairs(varieties, ("en-US", "en-GB")) == [("truck", "lorry")]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.tsv", TSV_WITH_IDS, (), r"line 1: there are 4 columns.*'0', 'Yes, I agree.'.*`columns`"),
        ("a.tsv", f"{TSV}a\tb\tc\n", (), "line 3: expected 2 columns, got 3"),
        ("a.csv", "en,es\nYes, I agree.,Sí.\n", (), "line 2: expected 2 columns, got 3"),
        ("a.csv", f'{CSV}"open,cell\n', (), "line 3: invalid CSV row"),
        ("a.txt", "Yes, I agree.\n", (), "line 1: .*two files, give both"),
        ("a.tsv", f"English\tFrench\n{TSV}", (), "the columns are 'English', 'French', not en and es"),
        ("a.tsv", "en-GB\ten-US\tes\n", (), "en could be the column 'en-GB' or 'en-US'"),
        ("a.tsv", TSV_WITH_IDS, (2, 5), "line 1: expected 5 columns, got 4"),
        ("a.tsv", TSV, ("a", "b"), "has no columns a and b"),
        ("a.tsv", TSV, (0, 1), "by number from 1"),
        ("a.tmx", "", (1, 2), "only from one table"),
        ("a.xml", "<?xml version='1.0'?>\n<tmx/>", (), "name TMX .tmx"),
    ],
    ids=range(12),
)
def test_ambiguous_or_malformed_table_is_rejected(write, name, content, columns, message):
    with pytest.raises(ValueError, match=message):
        read_pairs(write(name, content), columns=columns)


def format_tmx(*units):
    variants = (
        "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in unit.items()) for unit in units
    )
    return f"<tmx><body>{''.join(f'<tu>{unit}</tu>' for unit in variants)}</body></tmx>"


def test_tmx_region_subtag_selects_variety(write):
    path = write(
        "a.tmx", format_tmx({"en-US": "bus", "pt-PT": "autocarro", "pt-BR": "ônibus"}, {"en-GB": "yes", "pt": "sim"})
    )
    assert read_pairs(path, ("en", "pt_br")) == [("bus", "ônibus"), ("yes", "sim")]
    assert read_pairs(path, ("pt-PT", "pt-BR")) == [("autocarro", "ônibus"), ("", "")]
    with pytest.raises(ValueError, match="unit 1: pt could be pt-pt or pt-br"):
        read_pairs(path, ("en", "pt"))
    with pytest.raises(ValueError, match="no text in en-AU; it has en-gb, en-us"):
        read_pairs(path, ("en-AU", "pt-BR"))
    with pytest.raises(ValueError, match="both sides are en"):
        read_pairs(path, ("en", "EN"))


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ('See<ph>&lt;img alt="<sub>the map</sub>" src="x"&gt;</ph>here', "See the map here"),
        ("one<ph>&lt;br/&gt;</ph>two<ph x='1'/>three<ph/>.", "one two three."),
        ("one <ph>\\line</ph>two<ept>&lt;/li&gt;</ept><bpt>&lt;li&gt;</bpt>three", "one two three"),
        ("un<bpt>&lt;b&gt;</bpt>believ<ept>&lt;/b&gt;</ept>a<ph>&amp;shy;</ph><hi>bl</hi>e", "unbelievable"),
    ],
)
def test_tmx_native_codes_are_removed_and_keep_word_boundaries(write, segment, text):
    assert read_pairs(write("a.tmx", format_tmx({"en": segment, "es": "x"}))) == [(text, "x")]


def test_tmx_with_unsupported_encoding_is_rejected(write):
    with pytest.raises(ValueError, match=r"a.tmx: its encoding cannot be read.*UTF-8"):
        read_pairs(write("a.tmx", '<?xml version="1.0" encoding="Shift_JIS"?><tmx/>'))


def format_sgml(set_tag, *documents):
    elements = (
        f'<DOC docid="{name}" sysid={system}>\n<p>\n<seg id="1"> {text} </seg>\n</p></DOC>'
        for name, system, text in documents
    )
    return "\n".join([f'<{set_tag} setid="news">', *elements, f"</{set_tag}>"])


XML = """<?xml version='1.0' encoding='utf-8'?>
<dataset id="news"><collection id="general">
<doc id="a"><src lang="en"><p><seg id="1">R&amp;D</seg></p></src>
<ref lang="es" translator="A"><p><seg id="1">I+D</seg></p></ref>
<ref lang="es" translator="B"><p><seg id="1">ID</seg></p></ref>
<hyp lang="es" system="one"><p><seg id="1">R y D</seg></p></hyp>
<hyp lang="es" system="two"><p><seg id="1"/></p></hyp></doc>
<doc id="suite" testsuite="idioms"><src lang="en"><p><seg id="1">No reference</seg></p></src></doc>
<doc id="b"><src lang="en"><p><seg id="1">1 &lt; 2</seg></p></src>
<ref lang="es" translator="B"><p><seg id="1">2 > 1</seg></p></ref></doc>
</collection></dataset>"""


def test_wmt_sgml_and_xml_segments_are_paired(write):
    expected = [("R&D", "ID"), ("1 < 2", "2 > 1")]
    source = write("src.sgm", format_sgml("srcset", ("a", "x", "R&D"), ("b", "y", "1 < 2")))
    reference = write("ref.sgm", format_sgml("refset", ("b", "ref", "2 &gt; 1"), ("a", "ref", "ID")))
    dataset = write("news.xml", XML)
    assert (
        read_pairs(source, target=reference) == read_pairs(dataset) == read_pairs(dataset, target=dataset) == expected
    )
    two_references = write("two.sgm", format_sgml("refset", ("a", "A", "uno"), ("a", "B", "una")))
    assert [
        variant.lines for variant in parse_text_variants(read_lines(two_references), two_references, "reference")
    ] == [["uno"], ["una"]]
    assert read_segments(write("plain", ["<p> a", "<seg>"]), "source") == ["<p> a", "<seg>"]


def test_malformed_test_set_is_rejected(write):
    source = format_sgml("srcset", ("a", "x", "text"))
    with pytest.raises(ValueError, match="line 4: this <seg> has no </seg>"):
        read_segments(write("truncated.sgm", source.replace("</seg>", "")), "source")
    with pytest.raises(ValueError, match="one side of a test set"):
        read_pairs(write("src.sgm", source))
    with pytest.raises(ValueError, match=r"2 systems \(one, two\)"):
        read_segments(write("news.xml", XML), "output")
    with pytest.raises(ValueError, match=r"not well-formed XML: .*line 11"):
        read_segments(write("truncated.xml", XML[:-4]), "source")


def test_read_lines_error_names_non_text_format(write, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.en", "text\n")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.en"), io.BytesIO())
    write("a.A3.final", "# Sentence pair (1) source length 1 target length 1 alignment score : 0.1\na\nb ({ 1 })\n")
    write("nul", "a\nb\0c\n")
    write("wide", "a\n".encode("utf-16"))
    expected_messages = {
        "a.zip": "is a zip archive",
        "a.tar.gz": "is a tar archive",
        "a.A3.final": "GIZA's A3 format",
        "nul": "line 2: the text has a NUL byte",
        "wide": "not UTF-8 but UTF-16",
    }
    for name, message in expected_messages.items():
        with pytest.raises(ValueError, match=message):
            read_lines(tmp_path / name)
