"""Files above the limits on size and nesting."""

import gzip
import json
import subprocess
import sys

import pytest

import tbgae_jax as tb

LINE = json.dumps({"requests": [[[1], [2]]], "reward": 1, "extra": None})


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        ("[" * 100 + "]" * 100, "limit of 100 levels"),
        ("[" * 10**6 + "]" * 10**6, "limit of 100 levels"),
        ("9" * 5000, "5000 digits"),
    ],
    ids=["deep", "very deep", "long integer"],
)
@pytest.mark.parametrize("index", [0, 1])
def test_only_the_line_above_a_limit_is_lost(tmp_path, entry, error, index):
    lines = [LINE.replace("null", "[" * 99 + "]" * 99)] * 2
    lines.insert(index, LINE.replace("null", entry))
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"line {index + 1}: .*{error}"):
        tb.read_chat_log(path)
    with pytest.warns(UserWarning, match="left out 1 of 3"):
        assert len(tb.read_chat_log(path, on_error="skip").episodes) == 2


def test_a_long_line_is_skipped_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("tbgae_jax._src.logs.files.MAX_CHARACTERS", 100)
    long_line = LINE.replace("null", f'"{"a" * 500}"')
    (path := tmp_path / "log.jsonl").write_text("\n".join([long_line, LINE, long_line, "{", LINE]))
    with pytest.warns(UserWarning, match="(?s)3 of 5.*line 1: .*limit.*line 3: .*line 4: Not JSON"):
        tb.read_chat_log(path, on_error="skip")


def test_the_warning_counts_every_bad_line_and_lists_the_first(tmp_path):
    (path := tmp_path / "log.jsonl").write_text(LINE + '\n{"a": ' * 40_000)
    with pytest.warns(UserWarning, match="left out 40,000 of 40,001") as warnings:
        tb.read_chat_log(path, on_error="skip")
    assert len(str(warnings[0].message).splitlines()) == 101


CAPPED_READ = """
import resource, sys
import tbgae_jax as tb
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**30, size + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        tb.read_chat_log(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_a_gzip_of_10_gb_raises_under_a_cap_on_memory_and_time(tmp_path):
    paths = []
    for start, filler in [(b'{"a": "', b"a"), (b"[\n", b"1,\n"), (b"", b"\n"), (b"", b" ")]:
        paths.append(tmp_path / f"{len(paths)}.gz")
        paths[-1].write_bytes(gzip.compress(start) + gzip.compress(filler * 10**7) * 1000)
    output = subprocess.check_output([sys.executable, "-c", CAPPED_READ, *paths], text=True)
    assert ["limit" in line for line in output.splitlines()] == [True] * 4
