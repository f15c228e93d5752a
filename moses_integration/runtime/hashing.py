"""64-bit phrase hashes, a hash index from keys to rows, and a Bloom filter.

Phrases with equal hashes are treated as equal. Among 100 million phrases, the probability of any collision is 1 in
3,700. Hashes and keys are uint64.

An index is an open-addressing hash table with linear probing: int64 [slots, (key, row)], in which an empty slot
has the row `MISSING`. It is never resized, so it must be created with capacity for all its keys.

>>> keys = np.array([70, 50, 70, 90], np.uint64)
>>> find_rows(build_index(keys), np.array([70, 90, 60], np.uint64)).tolist()
[0, 3, -1]
>>> ids, first_rows = factorize_keys(keys)
>>> ids.tolist(), first_rows.tolist()
([0, 1, 0, 2], [0, 1, 3])
"""

import numpy as np

from moses_integration.runtime.jit import inline_kernel, jitable, kernel

MISSING = -1
"""The row of a key that is not in an index."""

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
"""2^64 divided by the golden ratio. A product with it has well-mixed high bits (Fibonacci hashing)."""

_KEY, _ROW = range(2)  # the columns of an index
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)  # both multipliers are from SplitMix64
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_SHIFT = np.uint64(31)
_SEPARATOR = _FIRST_MULTIPLIER  # an arbitrary word hash between the source and the target phrase
_INITIAL_CAPACITY = 1024
_GROWTH_FACTOR = 4
_KEYS_PER_FILTER_WORD = 4


@inline_kernel
def mix_hash(key: np.uint64) -> np.uint64:
    """Mix the bits of `key`. The function is a bijection that maps 0 to 0."""
    key = np.uint64(key)
    key = (key ^ (key >> _SHIFT)) * _FIRST_MULTIPLIER
    key = (key ^ (key >> _SHIFT)) * _SECOND_MULTIPLIER
    return key ^ (key >> _SHIFT)


@inline_kernel
def extend_hash(phrase_hash: np.uint64, word_hash: np.uint64) -> np.uint64:
    """Return the hash of the phrase `phrase_hash` followed by the word `word_hash`. The empty phrase has hash 0."""
    return mix_hash(phrase_hash) + np.uint64(word_hash)


@kernel
def hash_pairs(source_hashes: np.ndarray, target_hashes: np.ndarray) -> np.ndarray:
    """Return the hash of each phrase pair, from the parallel arrays `source_hashes` and `target_hashes`."""
    hashes = np.empty(len(source_hashes), np.uint64)
    for k in range(len(source_hashes)):
        hashes[k] = extend_hash(extend_hash(source_hashes[k], _SEPARATOR), target_hashes[k])
    return hashes


@kernel
def hash_spans(word_hashes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the phrase hash of each span of `word_hashes`, from `starts` (inclusive) to `ends` (exclusive)."""
    hashes = np.zeros(len(starts), np.uint64)
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            hashes[row] = extend_hash(hashes[row], word_hashes[k])
    return hashes


@inline_kernel
def compute_table_size(key_count: int) -> int:
    """Return the smallest power of two at which `key_count` keys give a load factor below 2/3."""
    size = 2
    while 2 * size <= 3 * key_count:
        size *= 2
    return size


@jitable
def create_index(capacity: int) -> np.ndarray:
    """Return an empty index for up to `capacity` keys."""
    return np.full((compute_table_size(capacity), 2), MISSING, np.int64)


@inline_kernel
def _find_slot(index: np.ndarray, key: np.uint64) -> int:
    """Return the slot of `key` in `index`, or the empty slot in which it would be inserted."""
    mask = len(index) - 1
    slot = int(np.int64(mix_hash(key))) & mask
    while index[slot, _ROW] >= 0 and index[slot, _KEY] != np.int64(key):
        slot = (slot + 1) & mask
    return slot


@inline_kernel
def find_row(index: np.ndarray, key: np.uint64) -> int:
    """Return the row of `key` in `index`, or `MISSING`."""
    return index[_find_slot(index, key), _ROW]


@inline_kernel
def insert_key(index: np.ndarray, key: np.uint64, row: int) -> int:
    """Map `key` to `row` unless `index` already contains it, and return the row that is stored for it."""
    slot = _find_slot(index, key)
    if index[slot, _ROW] < 0:
        index[slot, _KEY] = np.int64(key)
        index[slot, _ROW] = row
    return index[slot, _ROW]


@kernel
def build_index(keys: np.ndarray) -> np.ndarray:
    """Return an index that maps each of `keys` to the row of its first occurrence."""
    index = create_index(len(keys))
    for row in range(len(keys)):
        insert_key(index, keys[row], row)
    return index


@kernel
def find_rows(index: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the row of each of `keys` in `index`, or `MISSING`, as int64 [keys]."""
    rows = np.empty(len(keys), np.int64)
    for k in range(len(keys)):
        rows[k] = find_row(index, keys[k])
    return rows


@kernel
def build_bloom_filter(keys: np.ndarray) -> np.ndarray:
    """Return a Bloom filter with one bit for each of `keys`, as a uint64 array that is small enough for the cache."""
    bloom_filter = np.zeros(compute_table_size(len(keys) // _KEYS_PER_FILTER_WORD), np.uint64)
    for key in keys:
        word_index, mask = _locate_bit(bloom_filter, key)
        bloom_filter[word_index] |= mask
    return bloom_filter


@inline_kernel
def may_contain(bloom_filter: np.ndarray, key: np.uint64) -> bool:
    """Test whether `bloom_filter` contains `key`. The false positive rate is about 1 in 25."""
    word_index, mask = _locate_bit(bloom_filter, key)
    return bloom_filter[word_index] & mask != 0


@inline_kernel
def _locate_bit(bloom_filter: np.ndarray, key: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the array index and the bit mask of `key` in `bloom_filter`."""
    mixed = mix_hash(key)
    return mixed & np.uint64(len(bloom_filter) - 1), np.uint64(1) << (mixed >> np.uint64(64 - 6))


@kernel
def factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Assign consecutive ids to the distinct keys, in order of first occurrence.

    Args:
        keys: uint64 [rows].

    Returns:
        The id of each row, int32 [rows], and the first row of each id, int64 [distinct keys].
    """
    ids = np.empty(len(keys), np.int32)
    first_rows = np.empty(len(keys), np.int64)
    row = distinct_count = 0
    while row < len(keys):  # the index starts small, to fit the CPU cache, and is rebuilt whenever it is full
        capacity = _GROWTH_FACTOR * distinct_count + _INITIAL_CAPACITY
        index = create_index(capacity)
        for key_id in range(distinct_count):
            insert_key(index, keys[first_rows[key_id]], key_id)
        while row < len(keys) and distinct_count < capacity:
            ids[row] = insert_key(index, keys[row], distinct_count)
            first_rows[distinct_count] = row  # overwritten unless the key is new, which avoids a branch
            distinct_count += ids[row] == distinct_count
            row += 1
    return ids, first_rows[:distinct_count]


@kernel
def index_spans(word_hashes: np.ndarray, offsets: np.ndarray, max_length: int) -> np.ndarray:
    """Build an index of all phrases that occur in some sentences.

    Args:
        word_hashes: The hash of each token of the concatenated sentences.
        offsets: The sentence offsets in `word_hashes`.
        max_length: The maximum phrase length in tokens.

    Returns:
        An index from each phrase hash to the start position of the phrase's first occurrence.
    """
    phrase_count = 0
    for sentence in range(len(offsets) - 1):
        for start in range(offsets[sentence], offsets[sentence + 1]):
            phrase_count += min(max_length, offsets[sentence + 1] - start)
    index = create_index(phrase_count)
    for sentence in range(len(offsets) - 1):
        for start in range(offsets[sentence], offsets[sentence + 1]):
            phrase_hash = np.uint64(0)
            for k in range(start, min(start + max_length, offsets[sentence + 1])):
                phrase_hash = extend_hash(phrase_hash, word_hashes[k])
                insert_key(index, phrase_hash, start)
    return index
