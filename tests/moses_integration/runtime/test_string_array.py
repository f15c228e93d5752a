from hypothesis import given
from hypothesis import strategies as st

from moses_integration.runtime.hashing import hash_pairs
from moses_integration.runtime.string_array import StringArray, merge_sorted
from moses_integration.text.escapes import split_tokens


@given(st.lists(st.text("ab |\t", max_size=15), max_size=5))
def test_string_array_splits_like_str(lines):
    array = StringArray.from_strings(lines)
    assert array.split_tokens()[0].to_strings() == [token for line in lines for token in split_tokens(line)]
    expected = [[field.strip() for field in [*line.split("|||", 2), "", ""][:3]] for line in lines]
    columns = [column.to_strings() for column in array.split_fields(3)]
    assert [list(row) for row in zip(*columns, strict=True)] == expected


@given(*[st.lists(st.text("aé ", max_size=3)).map(sorted)] * 2)
def test_merge_sorted_preserves_order(first, second):
    merged, consumed_count = merge_sorted(StringArray.from_strings(first), StringArray.from_strings(second))
    assert merged.decode().split("\n")[:-1] + second[consumed_count:] == sorted(first + second)


def test_hashes_ignore_spacing_and_escapes_but_not_order():
    hashes = StringArray.from_strings(["a 's", "a  &apos;s", "'s a", "a's", "a &amp;apos;s"]).compute_hashes()
    assert hashes[0] == hashes[1]
    assert len(set(hashes[1:])) == 4
    assert len(set(hash_pairs(hashes[2:4], hashes[3:1:-1].copy()))) == 2
