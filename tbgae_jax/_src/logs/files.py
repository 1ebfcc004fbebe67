"""The JSON values of a log file: JSON Lines or one document, plain or gzipped."""

import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

MAX_CHARACTERS, MAX_DEPTH, MAX_BLANK_LINES = 2**28, 100, 2**20
_OTHER_FILES = {b"PK\x03\x04": "zip", b"PAR1": "Parquet", b"\x28\xb5\x2f\xfd": "Zstandard"}


def read_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value's location, and the value or a `ValueError`. A sole array gives its entries."""
    with path.open("rb") as file:
        if kind := _OTHER_FILES.get(file.peek(4)[:4]):
            raise ValueError(f"{path} is a {kind} file; expected JSON, plain or gzipped.")
        stream: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        try:
            encoding = json.detect_encoding(stream.peek(4))
            with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
                yield from ((at, _check_depth(x)) for at, x in _parse_file(text))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}.") from error


def _parse_file(text: TextIO) -> Iterator[tuple[str, Any]]:
    lines = _read_lines(text)
    if (first := next(lines, None)) is None:
        return
    location, value = first[0], _parse(first[1])
    if isinstance(value, ValueError) and len(first[1]) <= MAX_CHARACTERS:
        document = first[1] + text.read(MAX_CHARACTERS + 1 - len(first[1]))
        value, starts = _parse(document), document[: 2**24].split("\n", 100)[1:100]
        if isinstance(value, ValueError) and any(
            isinstance(_parse(x), dict) for x in starts if x[:1] == "{"
        ):
            text.seek(0)  # It is JSON Lines with a damaged first line.
            yield from ((at, _parse(line)) for at, line in _read_lines(text))
            return
        lines = iter(())
    if isinstance(value, list) and not (rest := list(itertools.islice(lines, 1))):
        yield from ((f"record {number}", x) for number, x in enumerate(value, 1))
        return
    yield location, value
    lines = itertools.chain(rest, lines) if isinstance(value, list) else lines
    yield from ((at, _parse(line)) for at, line in lines)


def _read_lines(text: TextIO) -> Iterator[tuple[str, str]]:
    """The lines that are not blank. One above the limit is truncated to one character more."""
    blank_count = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        blank_count = blank_count + 1 + len(line) // 256 if line.isspace() else 0
        if blank_count > MAX_BLANK_LINES:
            raise ValueError(f"Line {number} ends more blank space than the limit of a log.")
        if not blank_count:
            yield f"line {number}", line
        while len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            line = text.readline(MAX_CHARACTERS + 1)


def _parse(text: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        return ValueError(f"It is above the limit of {MAX_CHARACTERS:,} characters. Split it.")
    try:
        return json.loads(text.rstrip().encode())
    except UnicodeError:
        return ValueError("Not UTF-8. Save it as that.")
    except RecursionError:
        return ValueError(f"It is nested above the limit of {MAX_DEPTH} levels.")
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * ("\n" in text.strip())
        return ValueError(f"Not JSON: {error.msg}, at {line}column {error.colno}.")
    except ValueError as error:  # An integer above Python's limit on digits.
        return error


def _check_depth(value: Any) -> Any:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        entries = (y for x in level for y in (x.values() if isinstance(x, dict) else x))
        if not (level := [x for x in entries if isinstance(x, dict | list)]):
            return value
    return ValueError(f"It is nested above the limit of {MAX_DEPTH} levels.")
