"""Files as people save them read the same as clean ones; an ambiguous one is refused by line."""

import csv
import io
import json
import subprocess
import sys
import unicodedata
import warnings
import zipfile

import openpyxl
import pytest

from neurologic_fast import Glossary, InputError, Pattern
from neurologic_fast.api.files import cells
from neurologic_fast.api.files.options import option
from neurologic_fast.api.files.requests import RequestFile
from neurologic_fast.api.files.terms import banned_phrases
from neurologic_fast.common import limits
from neurologic_fast.common.text import TextFile

REQUESTS = [
    ["id", "prompt", "include", "exclude"],
    ["a1", 'She said, "où?"', "café; catch|caught", "dog"],
    ["a2", "Two\nlines", "", "naïve, cat"],
]
EXPECTED = [
    (
        "a1",
        {"prompt": 'She said, "où?"', "include": [["café"], ["catch", "caught"]], "exclude": [["dog"]], "clauses": []},
    ),
    ("a2", {"prompt": "Two\nlines", "include": [], "exclude": [["naïve"], ["cat"]], "clauses": []}),
]
TERMS = [["source", "target"], ["café", "Café|Kaffeehaus"], ["red wine", "Rotwein"], ["wine", "Wein"], ["a, b", "c"]]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


ENCODINGS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "big-endian utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: ("\n" + text + " \n\n").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}
LAYOUTS = {
    "commas": table,
    "semicolons": lambda rows: table(rows, ";"),
    "tabs": lambda rows: table(rows, "\t"),
    "no-break spaces": lambda rows: table(rows).replace(" ", "\xa0"),
    "all quoted": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "header case": lambda rows: table([[f" {name.upper()} " for name in rows[0]], *rows[1:]]),
    "title": lambda rows: table([["Autumn export, v2", "", ""], ["Prompt"], [], *rows], ";"),
    "separator line": lambda rows: "sep=;\n" + table(rows, ";"),
    "empty rows": lambda rows: table([row for one in rows for row in (one, [""] * len(one), [])]),
    "other columns": lambda rows: table([["notes" if row is rows[0] else "x", *row[::-1], ""] for row in rows]),
    "repeated header": lambda rows: table([*rows[:2], rows[0], *rows[2:]]),
}
FORMS = [(layout, "clean") for layout in LAYOUTS] + [("semicolons", encoding) for encoding in ENCODINGS]


@pytest.fixture
def save(tmp_path):
    def save(data, name="file.csv", encoding=None):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return TextFile(tmp_path / name, encoding)

    return save


@pytest.mark.parametrize(("layout", "encoding"), FORMS)
def test_tables_of_requests(save, layout, encoding):
    entries = RequestFile(save(ENCODINGS[encoding](LAYOUTS[layout](REQUESTS))))
    assert [(entry.id, entry.request) for entry in entries] == EXPECTED


@pytest.mark.parametrize(("layout", "encoding"), FORMS)
def test_glossaries(save, layout, encoding):
    glossary = Glossary.load(save(ENCODINGS[encoding](LAYOUTS[layout](TERMS))).path)
    found = glossary.terms("Red  wine at the CAFÉ, or a, b")
    assert [term.targets for term in found] == [["Rotwein"], ["Café", "Kaffeehaus"], ["c"]]
    assert glossary.terms("wine, red wine and more wine") == [("wine", ["Wein"], 2), ("red wine", ["Rotwein"], 1)]
    assert glossary.terms("swine in cafés") == []


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_json_lines_and_ban_lists(save, encoding):
    objects = [{"ID": name, **request, "note": 1} for name, request in EXPECTED]
    text = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in objects)
    assert [(e.id, e.request) for e in RequestFile(save(ENCODINGS[encoding](text), "file.jsonl"))] == EXPECTED
    assert banned_phrases(save(ENCODINGS[encoding]("café\n\n a, b \n"))) == ["café", "a, b"]


def test_escaped_accents_and_missing_ids(save):
    entries = RequestFile(save('{"prompt": "cafe\\u0301", "include": "a|b"}\n\n{"prompt": "", "id": 7}\n', "file.txt"))
    assert [(e.id, e.line, e.request["prompt"], e.request["include"]) for e in entries] == [
        (1, 1, "café", [["a", "b"]]),
        (7, 3, "", []),
    ]


def test_unquoted_text_in_tsv_and_in_a_lone_column(save):
    assert [e.request["prompt"] for e in RequestFile(save('id\tprompt\n1\t"Hi," he said\n2\t"Oh\n'))] == [
        '"Hi," he said',
        '"Oh',
    ]
    assert [e.request["prompt"] for e in RequestFile(save("prompt\nWell, then; yes\n"))] == ["Well, then; yes"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("a; b|c d ,e\nf;", [["a"], ["b", "c d"], ["e"], ["f"]]),
        (r"1,000; Paris\, Texas; a\|b; c:\dir", [["1,000"], ["Paris, Texas"], ["a|b"], [r"c:\dir"]]),
        ('["a, b", ["c", "d"]]', ["a, b", ["c", "d"]]),
        ("[sic]", [["[sic]"]]),
    ],
)
def test_cells(cell, expected):
    assert cells.clauses(cell) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1: expected a header row that names 'prompt'"),
        ("\nThe man,dog\n", "line 2: expected a header row that names 'prompt', not 'The man,dog'"),
        ("Title\nprompt,include,Include\n", "line 2: 2 columns are named 'include'"),
        ("prompt,exlude\n", "line 1: 'exlude' is not a field. Did you mean 'exclude'"),
        ('{\n "prompt": "a"\n}\n', "line 1: this is one JSON document"),
        (b"PK\x03\x04...", "is not a workbook that can be read"),
    ],
)
def test_an_ambiguous_file_is_refused(save, data, message):
    with pytest.raises(InputError, match=message):
        RequestFile(save(data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("cat,Katze\n", "line 1: expected a header row that names 'source' and 'target'"),
        ("source,target\ncat,Katze\ndog,\n", "line 3: a phrase in the target column is empty"),
        ("source,target\ncat,Katze,Kater\n", "line 2: a cell lies under no column name"),
    ],
)
def test_an_ambiguous_glossary_is_refused(save, data, message):
    with pytest.raises(InputError, match=message):
        Glossary.load(save(data).path)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.csv", b"x,Well, then,dog", "under no column name"),
        ("a.csv", b'x,"never closed,dog', "quote is not closed"),
        ("a.csv", b"x,caf\xe9,dog", "character 6 is not utf-8"),
        ("a.csv", b"x,a,['dog'", "starts like a list"),
        ("a.csv", b"x" * (limits.LINE_CHARACTERS + 1), "longer than the limit"),
        ("a.jsonl", b"x" * (3 * limits.LINE_CHARACTERS), "longer than the limit"),
        ("a.jsonl", b'{"prompt": "a"', "not JSON"),
        ("a.jsonl", b"[" * 100_000, "not JSON"),
        ("a.jsonl", b"7", "not a JSON object"),
        ("a.jsonl", b'{"include": "a"}', "no prompt"),
        ("a.jsonl", b'{"prompt": "a", "includes": "a"}', "Did you mean 'include'"),
        ("a.jsonl", b'{"prompt": "a", "include": "a", "include": "b"}', "'include' twice"),
        ("a.jsonl", b'{"prompt": "a", "include": 3}', "string or a list"),
        ("a.jsonl", b'{"prompt": "a", "id": NaN}', "the id must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_costs_only_itself(save, name, bad, message):
    head, good = ("id,prompt,include\n", "x,é,dog\n") if name == "a.csv" else ("\n", '{"prompt": "é"}\n')
    entries = list(RequestFile(save((head + good).encode() + bad + ("\n" + good * 2).encode(), name, "utf-8")))
    assert [(entry.line, entry.request.get("prompt")) for entry in entries] == [(2, "é"), (3, None), (4, "é"), (5, "é")]
    assert message in entries[1].fault


def test_another_encoding_can_be_named(save):
    assert banned_phrases(save("Łódź\n".encode("cp1250"), encoding="cp1250")) == ["Łódź"]
    with pytest.raises(InputError, match="line 2: character 1 is not cp1252"):
        banned_phrases(save(b"a\n\x81\n", encoding="cp1252"))


def notes_of(work, *arguments):
    with warnings.catch_warnings(record=True, action="always") as notes:
        return work(*arguments), " ".join(str(note.message) for note in notes)


@pytest.mark.parametrize("text", ["prompt\nThe man\n", "ID3\nMZ\n", '{"prompt": "caf\\u00e9"}\n', "", "é\n"])
def test_ascii_and_unicode_get_no_note(save, text):
    assert notes_of(save, text)[1] == ""


@pytest.mark.parametrize(("word", "encoding"), [("собака", "cp1251"), ("żółw", "cp1250"), ("警察", "shift_jis")])
def test_another_code_page_is_named_as_the_cause(tmp_path, word, encoding):
    path = tmp_path / "terms.csv"
    path.write_text(f"source,target\ndog,{word}\n", encoding)
    garbled = word.encode(encoding).decode("cp1252")
    assert (
        f"line 2: the file is not Unicode, so it is read as Windows-1252, which gives {garbled!r}"
        in (notes_of(Glossary.load, path)[1])
    )
    glossary, said = notes_of(Glossary.load, path, encoding)
    assert glossary.terms("dog") == [("dog", [word], 1)] and not said


@pytest.mark.parametrize(
    "cell", ["Pkw, Wagen", "Pkw / Wagen", "Pkw/Wagen", "Pkw; Wagen", "車、自動車", "Wagen (m)", "Wag*"]
)
def test_a_doubtful_target_is_named_by_its_line(save, cell):
    glossary, said = notes_of(Glossary.load, save(table([["source", "target"], ["car", cell]])).path)
    assert glossary.terms("car") == [("car", [cell], 1)] and "line 2" in said and repr(cell) in said


@pytest.mark.parametrize("cell", ["Pkw|Wagen", "km/h", "1,000 m", r"Paris\, Texas", '["a, b"]', "pattern:Wag*"])
def test_a_clear_target_gets_no_note(save, cell):
    assert notes_of(Glossary.load, save(table([["source", "target"], ["car", cell]])).path)[1] == ""


@pytest.mark.parametrize(
    ("name", "rows", "expected", "note"),
    [
        ("a.csv", [["word"], ["dog"], ["word"]], ["dog", "word"], "'word' is read as a header"),
        ("a.xlsx", [["Banned_Words"], ["dog"]], ["dog"], "'Banned_Words' is read as a header"),
        ("a.csv", [["", "phrase"], [0, "dog"], [1, "red wine"]], ["dog", "red wine"], ""),
        ("a.csv", [["term", "why"], ["dog", "rude"]], ["dog"], "these columns are ignored: 'why'"),
        ("a.xlsx", [["why", "term"], ["rude", "dog"]], ["dog"], "these columns are ignored: 'why'"),
        ("a.txt", [["word"], ["dog"]], ["word", "dog"], "'word' is banned, like every line"),
        ("a.csv", [["Autumn"], ["word"], ["dog"]], ["Autumn", "word", "dog"], "line 2: 'word' is banned"),
        ("a.csv", [["sep=;"], ["word"], ["dog"]], ["dog"], "line 2: 'word' is read as a header"),
        ("a.txt", [["dog"], ["word"]], ["dog", "word"], ""),
        ("a.txt", [], [], "the ban list is empty"),
    ],
)
def test_the_header_of_a_ban_list(save, name, rows, expected, note):
    phrases, said = notes_of(banned_phrases, save((workbook if name == "a.xlsx" else table)(rows), name))
    assert phrases == expected and (note in said if note else not said)


def read(file):
    """The ids and requests, and what was said about the file."""
    with warnings.catch_warnings(record=True, action="always") as notes:
        entries = list(RequestFile(file))
    assert not [entry.fault for entry in entries if entry.fault]
    return [(entry.id, entry.request) for entry in entries], " ".join(str(note.message) for note in notes)


def request(prompt, include=(), **more):
    return {"prompt": prompt, "include": list(include), "exclude": [], "clauses": [], **more}


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (",prompt,include\n0,The man,dog\n", ""),
        (",,prompt,include\n0,4,The man,dog\n", ""),
        ('"","prompt","include"\n"1","The man","dog"\n', ""),
        ('"prompt"\t"include"\n"1"\t"The man"\t"dog"\n', ""),
        ("Unnamed: 0,prompt,include\n0,The man,dog\n", "'Unnamed: 0'"),
        ("prompt_id,prompt,include\n7,The man,dog\n", "'prompt_id'"),
        ("id,prompt,uid,include\n,The man,x,dog\n", "'uid'"),
        ("prompt,include,exclude\nThe man,dog,NA\n", "NA is read as an empty cell"),
        ('{"prompt": "The man", "include": "dog", "include_words": ["cat"]}\n', "'include_words' is ignored"),
    ],
)
def test_index_and_extra_columns(save, data, named):
    entries, said = read(save(data))
    assert entries == [(1, request("The man", [["dog"]]))]
    assert named in said if named else not said


def test_a_quotation_across_the_rows_of_a_tsv_is_only_text(save):
    entries, _ = read(save('prompt\tinclude\n"Well\tdog\nThe man\tcat\nthat is all"\tpark\n', "a.tsv"))
    assert [one["prompt"] for _, one in entries] == ['"Well', "The man", 'that is all"']


def test_windows_1252_with_bytes_that_begin_utf_8(save):
    glossary = Glossary.load(save("source,target\ngreeting,„Gruß“\ncoffee,Café\n".encode("cp1252")).path)
    assert [term.targets for term in glossary.terms("a greeting and a coffee")] == [["„Gruß“"], ["Café"]]


@pytest.mark.parametrize(
    "data",
    [
        '{"prompt": "a", "stop": ["."], "ordered": true, "num_beams": 3, "bias": {"kite": 2}}\n',
        "prompt,stop,ordered,num_beams,bias\na,.,TRUE,3.0,kite=2\n",
    ],
)
def test_options_in_a_line_or_a_column(save, data):
    options = {"stop": ["."], "ordered": True, "num_beams": 3, "bias": {"kite": 2}}
    assert read(save(data)) == ([(1, request("a", options=options))], "")


@pytest.mark.parametrize(
    "cell",
    ["[dog, cat]", "['dog', 'cat']", "['dog' 'cat']", 'c("dog", "cat")', "[“dog”, “cat”]", "dog、cat", "dog，cat"],
)
def test_lists_inside_cells(cell):
    assert [clause if isinstance(clause, str) else clause[0] for clause in cells.clauses(cell)] == ["dog", "cat"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("police,", ["police"]),
        ('"police"', ["police"]),
        ("- “police”;", ["police"]),
        ("pol\u200bice\u200b", ["police"]),
        ("dog|dogs", ["dog", "dogs"]),
        ("[dog, cat]", ["dog", "cat"]),
        ("警察、小偷", ["警察", "小偷"]),
        ("pattern:polic*", [Pattern("polic*")]),
        ("!", ["!"]),
    ],
)
def test_ban_lists_as_people_type_them(save, line, expected):
    with warnings.catch_warnings(action="ignore"):
        assert banned_phrases(save(f"first\n{line}\n", "bans.txt")) == ["first", *expected]


@pytest.mark.parametrize("line", ["dog, cat", "# animals", "polic*"])
def test_a_doubtful_ban_is_named_by_its_line(save, line):
    with pytest.warns(UserWarning, match="line 2"):
        assert banned_phrases(save(f"first\n{line}\n", "bans.txt")) == ["first", line]


def workbook(rows):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(data)
    return data.getvalue()


def test_workbooks(save):
    assert read(save(workbook([["Autumn"], [], *REQUESTS]), "a.xlsx")) == (EXPECTED, "")
    assert Glossary.load(save(workbook(TERMS), "a.xlsx").path).terms("red wine") == [("red wine", ["Rotwein"], 1)]
    assert banned_phrases(save(workbook([["dog", 1999], ["cat"]]), "a.xlsx")) == ["dog", "1999", "cat"]
    assert "formula in cell 1 has no value" in next(iter(RequestFile(save(workbook([["prompt"], ["=A1"]]))))).fault


def test_a_huge_workbook_is_refused_under_a_cap_on_memory(tmp_path):
    path = tmp_path / "huge.xlsx"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("sheet", "w") as part,
    ):
        for _ in range(256):
            part.write(bytes(1 << 20))
    code = """import resource, sys, openpyxl
from neurologic_fast import Glossary
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (128 << 20),) * 2)
Glossary.load(sys.argv[1])"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=False)
    assert "LimitError: the unpacked size" in done.stderr


@pytest.mark.parametrize(("encoding", "message"), [("hex", "unknown text encoding"), ("utf-16", "is not utf-16 text")])
def test_an_encoding_that_does_not_fit(save, encoding, message):
    with pytest.raises(InputError, match=message):
        save("prompt\nThe man\n".encode("utf-16-le"), encoding=encoding)


@pytest.mark.parametrize("cell", ["1,200", "1.200", "1\u202f200", "１２００", "1200.0"])
def test_a_whole_number_as_spreadsheets_format_it(cell):
    assert option("max_new_tokens", cell) == 1200
    with pytest.raises(InputError, match="may mean thousands"):
        option("max_new_tokens", "1.000")
