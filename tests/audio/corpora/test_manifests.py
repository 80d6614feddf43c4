"""A manifest's text: its formats, encodings, quotes and size."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from padcollate.audio import AudioError, AudioFiles
from tests.audio.recordings import labels, offers, record
from tests.processes import python

ROWS = [{"wav": "a.wav", "text": "Café \u2028 one"}, {"wav": "a.wav", "text": "two"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("a.wav")


def read(content, name="list", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return labels(AudioFiles(name, **options))


@pytest.mark.parametrize(("pack", "name"), [(bytes, "list"), (gzip.compress, "list.gz")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.replace("\n{", "\r\n\n\ufeff{"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "wav,text\ra.wav,Café \u2028 one\ra.wav,two",
    ],
    ids=["lines", "joined", "list", "indented list", "jq", "csv"],
)
def test_every_form_of_the_same_rows_gives_the_same_items(text, encoding, pack, name):
    assert read(pack(text.encode(encoding)), name) == [{"text": row["text"]} for row in ROWS]


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_keyed_by_id_keep_both_their_key_and_their_own_id(indent):
    rows = {"u1": {"wav": "a.wav"}, "u2": {"wav": "a.wav", "id": 7}}
    assert read(json.dumps(rows, indent=indent)) == [{"id": "u1"}, {"manifest_id": "u2", "id": 7}]


def test_another_encoding_is_named_and_never_guessed():
    content = "path,text\na.wav,one\na.wav,café\n".encode("cp1252")
    with pytest.raises(AudioError, match="line 3: the byte 0xe9") as caught:
        read(content)
    assert read(content, **offers(caught.value)[0])[1] == {"text": "café"}
    assert read("path,t\na.wav,音声".encode("shift_jis"), encoding="shift_jis") == [{"t": "音声"}]
    assert read("path,t\na.wav,é".encode("utf-8-sig"), encoding="utf-8") == [{"t": "é"}]


@pytest.mark.parametrize("delimiter", "|\t")
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    "texts", [['"Stop, he said', "no", 'it ends."'], ['"Go," he said'], ['a 5" nail', '"']]
)
def test_quotes_in_a_transcript_stay_as_they_are(texts, header, delimiter):
    lines = ["id|text"] * header + [f"a|{text}" for text in texts]
    options = {"path": "{id}.wav", "names": None if header else ["id", "text"]}
    assert [r["text"] for r in read("\n".join(lines).replace("|", delimiter), **options)] == texts


def test_a_wholly_quoted_line_of_lj_speech_keeps_its_quotes():
    rows = read('a|"Go."|"Go."\n', names=["id", "text", "normalized"], path="{id}.wav")
    assert rows == [{"id": "a", "text": '"Go."', "normalized": '"Go."'}]


def test_a_quoted_cell_may_hold_a_line_that_looks_like_a_row():
    assert read('path|text\na.wav|"one\ntwo|three"\n') == [{"text": "one\ntwo|three"}]


def test_spaces_go_from_around_a_quoted_cell_and_stay_inside_it():
    rows = read('path,x,y\na.wav, "a"" ,b" ,5" nail\na.wav,"c\n ""d"" \ne" ,"f" ')
    assert rows == [{"x": 'a" ,b', "y": '5" nail'}, {"x": 'c\n "d" \ne', "y": "f"}]
    with pytest.raises(AudioError, match="line 4: a quote opens"):
        read('path,x\na.wav,"one\ntwo"\na.wav,"a" "b"\n')


def test_a_quoted_tab_is_kept_where_the_last_cell_is_empty():
    assert read('path\ttext\tnote\na.wav\t"a\tb"\t\n') == [{"text": "a\tb", "note": ""}]


@given(
    st.lists(st.tuples(*[st.text('ab ,;|\t\n"', max_size=5).map(str.strip)] * 2), min_size=1),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_reads_back_intact(texts, delimiter, quoting):
    text = io.StringIO()
    rows = [("path", "x", "y"), *(("a.wav", *pair) for pair in texts)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read(text.getvalue()) == [{"x": x, "y": y} for x, y in texts]


@pytest.mark.parametrize(
    "text",
    [
        'sep=,\na.wav,"one, two, three",1\n\na.wav,four,2\n',
        "a.wav;one, two, three;1\na.wav;four;2",
        "a.wav|one, two, three|1\na.wav|four|2",
        '"a.wav"\t"one, two, three"\t"1"\na.wav\tfour\t2\t',
    ],
)
def test_a_file_with_no_header_is_split_where_its_names_fit(text):
    wanted = [{"Text": "one, two, three", "n": "1"}, {"Text": "four", "n": "2"}]
    assert read(text, names=["path", "Text", "n"]) == wanted


def test_no_column_is_lost_to_the_items_own_keys():
    rows = read("audio_filepath,path,manifest_path,audio\na.wav,1,2,3\n")
    assert rows == [{"manifest_manifest_path": "1", "manifest_path": "2", "manifest_audio": "3"}]


@pytest.mark.parametrize("blank", ["NA", "n/a", "NaN", "NULL"])
def test_a_missing_duration_is_measured_however_it_is_spelled(blank):
    assert read(f"path,duration\na.wav,{blank}\n") == [{"duration": 0.2}]


@pytest.mark.parametrize(
    ("unit", "delimiter", "end"),
    [("samples", ";", "1.200"), ("samples", "\t", "1,200"), ("ms", "\t", "1,200")],
)
def test_a_time_with_a_thousands_separator_is_not_read_as_a_fraction(unit, delimiter, end):
    with pytest.raises(AudioError, match="decimals or thousands"):
        read(f"path|a|b\na.wav|0|{end}".replace("|", delimiter), segment=("a", "b"), unit=unit)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("[]", "has no rows"),
        ('{"path": "a.wav"}\n{"path": "a.wav"\n{"path": "a.wav"}\n', "line 2: it is not JSON"),
        ('{"path": "a.wav",\n{"path": "a.wav"}\n', "line 1: it is not JSON"),
        ('{\n "u": {\n  "wav": "a.wav",\n  text: 1\n }\n}', "not JSON.*line 4 column 3"),
        ('{"path": "a.wav"}\n[1]\n', "line 2: it is not a JSON object"),
        ('[{"path": "a.wav"}, {"text": "x"}]', "entry 2: it has no path"),
        ('[{"path": "a.wav"}, {"path": "b.wav"}]', r"b\.wav \(entry 2 of the manifest\)"),
        ('{"u": {"wav": "a.wav"}, "u": {"wav": "a.wav"}}', "the id 'u' twice"),
        ('{"path": "https://example.invalid/a.wav"}', "paths are URLs"),
    ],
)
def test_a_faulty_manifest_gets_its_true_cause(content, words):
    with pytest.raises(AudioError, match=words) as caught:
        read(content)
    assert "Excel" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("list.jsonl", '// clips\n{"path": "a.wav"}', "line 1: it is not JSON"),
        ("list.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "not a whole gzip file"),
        ("list.gz", LINES, r"take \.gz off its name"),
        ("list", gzip.compress(LINES.encode(), mtime=0), r'end its name with "\.gz"'),
        ("list.xlsx", b"PK\x03\x04\x14\x00\x06\x00\xff\xfe", '"CSV UTF-8" in Excel'),
    ],
)
def test_a_manifest_that_is_not_what_its_name_says_gets_the_fix(name, content, words):
    with pytest.raises(AudioError, match=words):
        read(content, name)


def test_reading_leaves_the_csv_modules_limit_as_it_was():
    before = csv.field_size_limit()
    assert len(read(f'path,text\na.wav,"{"x" * (before + 1)}"\n')[0]["text"]) == before + 1
    assert csv.field_size_limit() == before


UNDER_A_CAP = r"""
import gzip, json, resource, time
from padcollate.audio import AudioError, AudioFiles

def items(content, name="list", **options):
    open(name, "wb").write(content.encode() if isinstance(content, str) else content)
    return list(AudioFiles(name, progress=False, **options))

long, wide = "x" * 200_000, [f"column {n:060}" for n in range(10_000)]
deep = lambda depth: '{"path": "a.wav", "x": ' + "[" * depth + "]" * depth + "}"
CASES = {
    "long cell": lambda: len(items(f"path,text\na.wav,{long}")[0]["text"]),
    "long quoted cell": lambda: len(items(f'path\ttext\na.wav\t"{long[1:]}\"\""')[0]["text"]),
    "long name": lambda: len(list(items(f"path,{long}\na.wav,1")[0])[-1]),
    "many columns": lambda: len(items(",".join(["path", *wide]) + "\na.wav" + ",1" * 10_000)[0]),
    "long path": lambda: items(f"path\n{long}.wav"),
    "long duration": lambda: items(f"path,duration\na.wav,{long}"),
    "long number": lambda: items("path,n\na.wav," + "1" * 200_000 + "x", types={"n": int}),
    "long digits in JSON": lambda: items('{"path": "a.wav", "duration": ' + "1" * 200_000 + "}"),
    "long line": lambda: items(long),
    "many columns, no path": lambda: items(",".join(wide) + "\n" + "1," * 10_000),
    "many keys, no path": lambda: items(json.dumps(dict.fromkeys(wide, "v"))),
    "many quotes": lambda: items("path,text\na.wav," + '" ' * 200_001),
    "deep JSON": lambda: items(deep(200_000)),
    "gzip of nothing much": lambda: items(gzip.compress(b" " * 2**24) * 64, "list.gz"),
}
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, mapped + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15,) * 2)
results = {}
for name, case in CASES.items():
    try:
        results[name] = case()
    except AudioError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


@pytest.mark.linux
@pytest.mark.integration
def test_an_outsized_manifest_is_read_or_gets_a_short_cause_under_a_cap_on_memory_and_time():
    results = json.loads(python("-c", UNDER_A_CAP).stdout)
    sizes = {"long cell": 200_000, "long quoted cell": 200_000, "long name": 200_000}
    sizes["many columns"] = 10_003
    assert {name: results.pop(name) for name in sizes} == sizes
    causes = {
        "long path": "cannot be opened",
        "long duration": "duration is 'xxx",
        "long number": "cannot be converted by int",
        "long digits in JSON": "digits",
        "long line": "no column of paths",
        "many columns, no path": "no column of paths",
        "many keys, no path": "no column of paths",
        "many quotes": "a quote opens",
        "deep JSON": "recursion depth",
        "gzip of nothing much": "over 200 times its size",
    }
    assert results.keys() == causes.keys()
    assert {n: m for n, m in results.items() if causes[n] not in m or len(m) > 1200} == {}
