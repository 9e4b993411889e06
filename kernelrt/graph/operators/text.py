"""Operators on strings, which run on the host."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernelrt.dtypes import BOOL, FLOAT32, INT64, OBJECT
from kernelrt.graph.operators.registry import HostFunction, get_choice, host_op
from kernelrt.graph.shape_constraints import ShapeError

START_MARK, END_MARK = "\x02", "\x03"


def _compile_regex(pattern: str, longest_match: bool = False) -> Any:
    import re2  # The import is deferred because most models have no regular expression.

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest_match, True, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ShapeError(f"has the invalid RE2 regular expression {pattern!r}: {reason}") from None


def _pad_rows(rows: Sequence[Sequence[str]], shape: tuple[int, ...], fill: str) -> np.ndarray:
    """Pad `rows` to equal length with `fill`, and return them as an array of `shape` plus a last axis."""
    width = max(map(len, rows), default=0)
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], OBJECT).reshape(*shape, width)


@host_op(since=20)
def StringConcat() -> HostFunction:
    return lambda a, b: [np.asarray(a + b, OBJECT)]


@host_op(since=20)
def StringSplit(*, delimiter: str = "", maxsplit: int = -1) -> HostFunction:
    def split_strings(x: np.ndarray) -> list[np.ndarray]:
        rows = [(text if delimiter else text.strip()).split(delimiter or None, maxsplit) for text in x.flat]
        return [_pad_rows(rows, x.shape, ""), np.array([*map(len, rows)], INT64).reshape(x.shape)]

    return split_strings


@host_op(since=20)
def RegexFullMatch(*, pattern: str = "") -> HostFunction:
    regex = _compile_regex(pattern)
    return lambda x: [np.array([bool(regex.fullmatch(text)) for text in x.flat], BOOL).reshape(x.shape)]


@host_op(since=10)
def StringNormalizer(
    *, case_change_action: str = "NONE", is_case_sensitive: int = 0, stopwords: Sequence[str] = (), locale: str = ""
) -> HostFunction:
    """Remove `stopwords` and change case by Unicode's rules. `locale` is ignored."""
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change_case = get_choice("case_change_action", case_change_action, changes)
    to_comparable = changes["NONE" if is_case_sensitive else "LOWER"]
    stopword_set = set(map(to_comparable, stopwords))

    def normalise_strings(x: np.ndarray) -> list[np.ndarray]:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise ShapeError(f"requires strings of shape [C] or [1, C], got shape {list(x.shape)}")
        words = [change_case(text) for text in x.flat if to_comparable(text) not in stopword_set]
        return [np.array(words or [""], OBJECT).reshape(*x.shape[:-1], -1)]

    return normalise_strings


@host_op(domain="com.microsoft")
def Tokenizer(
    *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> HostFunction:
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ShapeError(
            f"requires either separators or tokenexp, and mincharnum >= 1, got separators={list(separators)}, "
            f"tokenexp={tokenexp!r} and mincharnum={mincharnum}"
        )
    splits_characters = tokenexp == "." or list(separators) == [""]
    if splits_characters and mincharnum > 1:
        raise ShapeError(f"requires mincharnum=1 to split into characters, got mincharnum={mincharnum}")
    regexes = [_compile_regex(pattern, longest_match=True) for pattern in separators or [tokenexp]]

    def find_matches(text: str) -> Iterator[str]:
        matches = regexes[0].finditer(text)
        while (match := next(matches, None)) and match.start() < len(text):
            if match.end() - match.start() >= mincharnum:
                yield match[0]
            elif match.end() > match.start() + 1:
                # A longer match may begin inside one that is too short.
                matches = regexes[0].finditer(text, match.start() + 1)

    def split_text(text: str, separator: Any) -> Iterator[str]:
        """Split `text`. As in ONNX Runtime, a `separator` that matches the empty string removes the next character."""
        start = 0
        for match in separator.finditer(text):
            if match.start() >= start:
                yield text[start : match.start()]
                start = max(match.end(), match.start() + 1)
        yield text[start:]

    def tokenise_text(text: str) -> list[str]:
        if splits_characters:
            return [*text]
        if tokenexp:
            return [*find_matches(text)]
        parts = [text]
        for separator in regexes:
            parts = [token for part in parts for token in split_text(part, separator) if len(token) >= mincharnum]
        return parts

    def tokenise_strings(x: np.ndarray) -> list[np.ndarray]:
        rows = [*map(tokenise_text, x.flat)]
        return [
            _pad_rows([[START_MARK, *r, END_MARK] for r in rows] if mark and any(rows) else rows, x.shape, pad_value)
        ]

    return tokenise_strings


@host_op(since=9)
def TfIdfVectorizer(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_strings: Sequence[str] = (),
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> HostFunction:
    pool: tuple[Any, ...] = (*pool_strings, *pool_int64s)
    levels = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), start=1)
    grams = [pool[index : index + length] for length, (start, end) in levels for index in range(start, end, length)]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    scale = np.ones(max(ngram_indexes) + 1, FLOAT32)
    if get_choice("mode", mode, {"TF": False, "IDF": True, "TFIDF": True}) and weights:
        scale[list(ngram_indexes)] = weights

    def find_columns(row: list[Any]) -> Iterator[int]:
        for length in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1):
            for stride in range(1, min(max_skip_count, len(row)) + 2 if length > 1 else 2):
                candidates = zip(*(row[index * stride :] for index in range(length)), strict=False)
                yield from (columns[gram] for gram in candidates if gram in columns)

    def count_ngrams(x: np.ndarray) -> list[np.ndarray]:
        rows = np.atleast_2d(x).tolist()
        result = np.zeros((len(rows), len(scale)), FLOAT32)
        for result_row, row in zip(result, rows, strict=True):
            indices, counts = np.unique(np.fromiter(find_columns(row), INT64), return_counts=True)
            result_row[indices] = scale[indices] * (1 if mode == "IDF" else counts)
        return [result.reshape(*x.shape[:-1], len(scale))]

    return count_ngrams
