import csv
import io
import json
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from rlvr_lightning import UserError
from rlvr_lightning.configs.yaml_text import to_yaml
from rlvr_lightning.datamodules.reading import read_config, read_rows

ROWS = [{"prompt": 'Is it "7", or; café?\nSay.', "ground_truth": "007"}, {"prompt": "Half", "ground_truth": "1/2"}]
fuzz = settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))


def table(rows=ROWS, separator=",", header=("prompt", "ground_truth")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def rows(path):
    return [row for _, row in read_rows(path)]


CLEAN = {
    "a.csv": table(),
    "a.tsv": table(separator="\t"),
    "a.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "a.json": json.dumps(ROWS, indent=2),
    "a.txt": json.dumps(ROWS),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(save, name, encoding):
    assert rows(save(name, f"\n{CLEAN[name]}\n\n".replace("\n", "\r\n").encode(encoding))) == ROWS


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("title", ["", "My prompts\n", "Prompts{0}\n{0}\n", "Prompts, May, final\n\n", "sep={0}\n"])
def test_separators_titles_and_headers(save, separator, title):
    text = title.format(separator) + table(ROWS, separator, (" PROMPT", "Ground Truth "))
    assert rows(save("a.csv", text)) == ROWS


def test_one_column(save):
    expected = [{"prompt": "Add 1; 2"}, {"prompt": "a, b"}]
    assert rows(save("a.csv", 'My prompts\n\nPrompt\nAdd 1; 2\n"a, b"\n')) == expected


def test_rows_know_their_lines(save):
    assert [where.rpartition(", ")[2] for where, _ in read_rows(save("a.csv", table()))] == ["line 2", "line 4"]
    assert [where.rpartition(", ")[2] for where, _ in read_rows(save("a.json", CLEAN["a.json"]))] == [
        "line 2",
        "line 6",
    ]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet") == ROWS


BAD = [
    ("a.csv", "", "no rows"),
    ("a.csv", "a,b\n", "no rows"),
    ("a.csv", "a,A \n1,2\n", "line 1: two columns"),
    ("a.csv", "a,b\n1,2\n1,2,3\n", "line 3: the row has 3 cells"),
    ("a.csv", "a,b\n1\n", "line 2: the row has 1 cells"),
    ("a.csv", 'a,b\n1,"2\n3,4\n', "line 2: a quoted cell"),
    ("a.csv", "a,b\n1,café\n".encode("cp1252"), "line 2: this is not UTF-8"),
    ("a.csv", "a,b\n1," + "x" * 4_000_001, "line 2: the row has over"),
    ("a.jsonl", '{"a": 1}\n{"a": \n{"a": 3}\n', "line 2: the row is not valid JSON"),
    ("a.jsonl", '{"a": 1}\n7\n', "line 2: expected a JSON object"),
    ("a.jsonl", '{"a": 1, "b": 2, "a": 3}', "'a' appears twice"),
    ("a.jsonl", '{"a": "\\ud800"}', "half of a character"),
    ("a.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, "nested"),
    ("a.jsonl", '{"a": "' + "x" * 4_000_001 + '"}', "line 1: the row has over"),
    ("a.json", '[{"a": 1},', "never closed"),
    ("a.parquet", "a,b\n", "as Parquet"),
    ("c.yaml", "# nothing\n", "no settings"),
    ("c.yaml", "a: 1\nb: 2\na: 3\n", "line 3: .*duplicate key .a."),
    ("c.yaml", "a:\n\tb: 1\n", "line 2.*plain spaces"),
    ("c.yaml", "a: !!python/name:os.getcwd\n", "line 1: could not determine a constructor"),
    ("c.yaml", "a: &a [*a]\n", "aliases written out"),
    ("c.yaml", "a: " + "[" * 100_000, "nested"),
    ("c.yaml", "k0: &k0 1\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(40)), "nested"),
    ("c.yaml", "k0: &k0 1\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(25)), "20,000 values"),
    ("c.yaml", "#" * 1_000_001, "over the limit"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[f"{case[0]} {case[2]}" for case in BAD])
def test_bad_files_are_refused(save, name, content, message):
    with pytest.raises(UserError, match=message) as caught:
        (read_config if name == "c.yaml" else rows)(save(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", ""])
def test_missing_file(tmp_path, name):
    with pytest.raises(UserError, match="Cannot read"):
        rows(tmp_path / name)


def test_config_values(save):
    text = "a: &a {rate: 3e-6, n: 010}\r\nb:\r\n  <<: *a\r\n  n: 2025-01-01\r\n"
    expected = {"a": {"rate": 3e-6, "n": 10}, "b": {"rate": 3e-6, "n": "2025-01-01"}}
    assert read_config(save("c.yaml", text.encode("utf-16"))) == expected
    assert read_config(save("c.json", json.dumps(expected, indent="\t"))) == expected
    wide = {"prompt": "Be kind \U0001f600", "text": "3e-6"}
    assert read_config(save("c.json", json.dumps(wide))) == wide
    assert read_config(save("c.yaml", yaml.safe_dump({"a": [1e-5, None, True]}))) == {"a": [1e-5, None, True]}


WORDS = [
    "yes",
    "No",
    "3e-6",
    "010",
    "0x10",
    "1:30",
    "2025-01-01",
    "~",
    "=",
    "<<",
    ".nan",
    "._",
    "1_0",
    " a\n b \n",
    "a " * 99,
]
scalars = st.sampled_from(WORDS) | st.text() | st.text("-+.:_e019 #\n") | st.integers() | st.floats(allow_nan=False)


@fuzz
@given(st.dictionaries(st.sampled_from(WORDS) | st.text(), st.lists(scalars | st.booleans() | st.none()), min_size=1))
@example({word: [word, 1e-5, 1e22] for word in WORDS})
def test_a_written_config_is_read_back_by_us_and_by_pyyaml(save, config):
    text = to_yaml(config)
    assert list(read_config(save("c.yaml", text)).items()) == list(config.items())
    assert yaml.safe_load(text) == config


cells = st.text(' ,;|\t"\nab1é', max_size=8)


@fuzz
@given(st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_written_table_is_read_back(save, pairs, separator):
    written = [{"prompt": prompt, "ground_truth": answer} for prompt, answer in pairs]
    try:
        assert rows(save("a.csv", table(written, separator))) == written
    except UserError as error:  # such as "1,\n1", which two stray quotes would make too
        assert "looks like a row of its own" in str(error)
        assert any("\n" in prompt + answer and separator in prompt + answer for prompt, answer in pairs)


PIECES = [*'{}[]",;:\n\t -&*!?|>#\\', "a", "1", "1e", ".", "_", ": ", "<<", "!!int ", "!!map ", '{"a":', "\\U", "\0"]


@fuzz
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_is_read_or_refused(save, text):
    for name in ("a.csv", "a.json"):
        with suppress(UserError):
            assert all(isinstance(row, dict) for row in rows(save(name, text)))
    with suppress(UserError):
        assert isinstance(read_config(save("c.yaml", text)), dict)
