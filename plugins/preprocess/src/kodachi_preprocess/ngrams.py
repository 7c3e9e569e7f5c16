"""Hashed word and character n-grams, and their TF-IDF vectors.

Model files store hash buckets, so the tokenization and the hash function can never change.
"""

import functools
import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from kodachi.arrays import AnyArray, Codes, Indices
from kodachi.compiling import inline, kernel

_BUCKET_BITS = 20
BUCKET_COUNT = 2**_BUCKET_BITS
STATISTIC_NAMES = ("log length", "digits", "capitals", "letters", "spaces")

# The last bit of a bucket is its analyzer. Each analyzer's part of a vector is normalized apart.
_WORDS, _CHARACTERS = 0, 1
_MAX_NGRAM_CHARACTERS = 4
# Character n-grams cover only the start of a document: in long text, words carry the signal.
_MAX_CHARACTER_PREFIX = 256
_MAX_TERMS = 2**16
_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


class TermCounts(NamedTuple):
    """A CSR matrix of documents by hash buckets."""

    counts: Codes
    buckets: Codes
    offsets: Indices


def count_terms(documents: Sequence[str]) -> TermCounts:
    """Return the n-gram counts of the documents, ignoring case and Unicode compatibility forms."""
    folded = (unicodedata.normalize("NFKC", document).casefold() for document in documents)
    padded = [f" {' '.join(document.split())} " for document in folded]
    return TermCounts(*_count_ngrams(*_encode_code_points(padded)))


def compute_statistics(documents: Sequence[str]) -> AnyArray:
    """Return the `STATISTIC_NAMES` of each document. All but the first are fractions."""
    code_points, offsets = _encode_code_points([f"{document}\0" for document in documents])
    characters, lengths = code_points.view("<U1"), np.diff(offsets) - 1
    predicates = (np.strings.isdigit, np.strings.isupper, np.strings.isalpha, np.strings.isspace)
    matches = np.array([predicate(characters) for predicate in predicates])
    counts = np.add.reduceat(matches, offsets[:-1], axis=1, dtype=np.int32)
    return np.vstack([np.log1p(lengths), counts / np.maximum(lengths, 1)]).T.astype(np.float32)


def _encode_code_points(documents: Sequence[str]) -> tuple[NDArray[np.uint32], Indices]:
    code_points = np.frombuffer("".join(documents).encode("utf-32-le"), np.uint32)
    return code_points, np.array([0, *map(len, documents)]).cumsum()


@attrs.frozen(eq=False, slots=False)
class Vocabulary:
    """The hash buckets that are terms, and their inverse document frequencies."""

    buckets: Codes
    idf: NDArray[np.float32]

    @classmethod
    def from_counts(cls, blocks: Sequence[TermCounts]) -> Self:
        """Return the most frequent terms among those that occur in two or more documents."""
        frequencies = np.zeros(BUCKET_COUNT, np.int32)
        for block in blocks:
            np.add.at(frequencies, block.buckets, np.int32(1))
        buckets = np.flatnonzero(frequencies > 1)
        buckets = np.sort(buckets[np.argsort(-frequencies[buckets], kind="stable")[:_MAX_TERMS]])
        document_count = sum(len(block.offsets) - 1 for block in blocks)
        idf = 1 + np.log((1 + document_count) / (1 + frequencies[buckets]))
        return cls(buckets.astype(np.int32), idf.astype(np.float32))

    @functools.cached_property
    def _term_indices(self) -> Codes:
        indices = np.full(BUCKET_COUNT, -1, np.int32)
        indices[self.buckets] = np.arange(len(self.buckets))
        return indices

    def vectorize(self, counts: TermCounts) -> sparse.csr_array:
        """Return the sublinear TF-IDF matrix of documents by terms."""
        arrays = _compute_tf_idf(counts, self._term_indices, self.idf)
        return sparse.csr_array(arrays, shape=(len(counts.offsets) - 1, len(self.buckets)))


@inline
def _update_hash(state: np.uint64, value: np.uint64) -> np.uint64:
    """One step of 64-bit FNV-1a, on a code point or a hash instead of a byte."""
    return (state ^ value) * np.uint64(_FNV_PRIME)


@inline
def _get_bucket(state: np.uint64, analyzer: int) -> np.int64:
    mixed = (state ^ (state >> np.uint64(32))) * np.uint64(_GOLDEN_RATIO)
    return np.int64(mixed >> np.uint64(65 - _BUCKET_BITS)) * 2 + analyzer


@inline
def _is_separator(code: int) -> bool:
    if code < 0xC0:
        return not (0x30 <= code <= 0x39 or 0x61 <= code <= 0x7A)
    return 0x2000 <= code <= 0x206F or 0x3000 <= code <= 0x303F  # general and CJK punctuation


@inline
def _is_unspaced(code: int) -> bool:
    """Whether a character counts as a word, because its script has no spaces between words."""
    return (
        0x0E00 <= code <= 0x109F  # Thai, Lao, Tibetan and Myanmar
        or 0x1780 <= code <= 0x17FF  # Khmer
        or 0x2E80 <= code <= 0x9FFF  # kana and CJK ideographs
        or code >= 0x1F000  # emoji and rare ideographs
    )


@inline
def _hash_words(text: NDArray[np.uint32], out: Codes) -> int:
    """Write the buckets of the words and word bigrams of space-padded `text`. Return the count."""
    count, word, previous = 0, np.uint64(_FNV_OFFSET), np.uint64(0)
    for index in range(len(text) - 1):
        code, following = text[index], text[index + 1]
        if _is_separator(code):
            continue
        word = _update_hash(word, np.uint64(code))
        if _is_separator(following) or _is_unspaced(following) or _is_unspaced(code):
            out[count] = _get_bucket(word, _WORDS)
            out[count + 1] = _get_bucket(_update_hash(previous * np.uint64(3), word), _WORDS)
            count, word, previous = count + 2, np.uint64(_FNV_OFFSET), word
    return count


@inline
def _hash_characters(text: NDArray[np.uint32], out: Codes, count: int) -> int:
    """Write the buckets of the character n-grams from `out[count]` on. Return the new count."""
    for start in range(min(len(text), _MAX_CHARACTER_PREFIX)):
        state = _update_hash(np.uint64(_FNV_OFFSET), np.uint64(text[start]))
        for index in range(start + 1, min(start + _MAX_NGRAM_CHARACTERS, len(text))):
            state = _update_hash(state, np.uint64(text[index]))
            out[count] = _get_bucket(state, _CHARACTERS)
            count += 1
    return count


@kernel
def _count_ngrams(code_points: NDArray[np.uint32], starts: Indices) -> tuple[Codes, Codes, Indices]:
    """Return the fields of `TermCounts`, with a row's buckets in order of first occurrence."""
    max_per_character = _MAX_NGRAM_CHARACTERS + 1
    buckets = np.empty(max_per_character * len(code_points), np.int32)
    counts, offsets = np.empty(len(buckets), np.int32), np.zeros(len(starts), np.int64)
    for document in range(len(starts) - 1):
        text, first = code_points[starts[document] : starts[document + 1]], offsets[document]
        hashed = buckets[first:]
        hash_count = _hash_characters(text, hashed, _hash_words(text, hashed))
        # Deduplicate in place, with an open-addressing table of indices into `buckets`.
        table, stop = np.full(2 * hash_count + 1, -1, np.int64), first
        for index in range(hash_count):
            bucket = hashed[index]
            slot = np.int64(bucket) * len(table) >> _BUCKET_BITS
            while table[slot] >= 0 and buckets[table[slot]] != bucket:
                slot = slot + 1 if slot + 1 < len(table) else np.int64(0)
            if table[slot] < 0:
                table[slot], buckets[stop], counts[stop] = stop, bucket, 0
                stop += 1
            counts[table[slot]] += 1
        offsets[document + 1] = stop
    return counts[: offsets[-1]].copy(), buckets[: offsets[-1]].copy(), offsets


@kernel
def _compute_tf_idf(
    terms: TermCounts, term_indices: Codes, idf: NDArray[np.float32]
) -> tuple[NDArray[np.float32], Codes, Codes]:
    """Return CSR arrays in which each analyzer's part of a row has a squared norm of 1/2."""
    values, indices = np.empty(len(terms.counts), np.float32), np.empty(len(terms.counts), np.int32)
    offsets, stop = np.zeros(len(terms.offsets), np.int32), 0
    for document in range(len(offsets) - 1):
        squares = np.zeros(2)
        for entry in range(terms.offsets[document], terms.offsets[document + 1]):
            bucket, count = terms.buckets[entry], terms.counts[entry]
            if term_indices[bucket] >= 0:
                value = np.float64(idf[term_indices[bucket]])
                if count > 1:
                    value *= 1 + math.log(count)
                values[stop], indices[stop] = value, bucket
                squares[bucket & 1] += value * value
                stop += 1
        for entry in range(offsets[document], stop):
            values[entry] /= math.sqrt(2 * squares[indices[entry] & 1])
            indices[entry] = term_indices[indices[entry]]
        offsets[document + 1] = stop
    return values[:stop], indices[:stop], offsets
