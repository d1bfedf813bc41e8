"""Diagnostics for other programs to read. File names and messages stay text in each format."""

import json
import os
import urllib.parse

import pytest

from mosaic_passes import Diagnostic, Note, format_diagnostics

NOTES = (Note("allocated here", "src/kernel.py", 4, 9), Note("this is a limit of JAX"))
ERROR = Diagnostic("sparse-mma-m", "error", "M is 64", "src/kernel.py", 19, 5, "use 128", NOTES)
WARNING = Diagnostic("no-kernel", "warning", "found none")
REMARK = Diagnostic("sparse-mma-m", "remark", "padded", "src/kernel.py", 19)

ODD_NAME = 'a b,line=1::100%#?"\\\r\n::error::\x1b[2Jé\udcff.py'
ODD_TEXT = "100%0A\r\n::add-mask::x {0} [a](b) \x1b[2J\udcff"
ODD = Diagnostic("r", "error", ODD_TEXT, ODD_NAME, 1, 2, ODD_TEXT, (Note(ODD_TEXT, ODD_NAME),))


def sarif_run(*diagnostics):
    log = json.loads(format_diagnostics(diagnostics, "sarif"))
    assert log["version"] == "2.1.0"
    [run] = log["runs"]
    return run


def uri_of(location):
    return location["physicalLocation"]["artifactLocation"]["uri"]


def test_json_holds_every_field_exactly():
    document = json.loads(format_diagnostics([ERROR, WARNING, ODD], "json").encode("ascii"))
    restored = [
        Diagnostic(**entry | {"notes": tuple(Note(**note) for note in entry["notes"])})
        for entry in document["diagnostics"]
    ]
    assert (document["ok"], restored) == (False, [ERROR, WARNING, ODD])
    assert json.loads(format_diagnostics([WARNING], "json"))["ok"]


def test_sarif_describes_the_rules_and_relates_the_notes():
    run = sarif_run(ERROR, WARNING, REMARK)
    rules, (error, warning, remark) = run["tool"]["driver"]["rules"], run["results"]
    assert [rules[r["ruleIndex"]]["id"] for r in run["results"]] == [
        r["ruleId"] for r in run["results"]
    ]
    assert [rule["defaultConfiguration"]["level"] for rule in rules] == ["error", "warning"]
    assert "128 rows" in rules[0]["shortDescription"]["text"]
    assert [result["level"] for result in run["results"]] == ["error", "warning", "note"]
    assert error["message"]["text"] == "M is 64\nnote: this is a limit of JAX\nhelp: use 128"
    [place], [related] = error["locations"], error["relatedLocations"]
    assert place["physicalLocation"]["region"] == {"startLine": 19, "startColumn": 5}
    assert (uri_of(related), related["message"]["text"]) == ("src/kernel.py", "allocated here")
    assert warning["locations"] == []
    assert remark["locations"][0]["physicalLocation"]["region"] == {"startLine": 19}


def test_sarif_makes_no_link_or_placeholder_out_of_text():
    [result] = sarif_run(ODD)["results"]
    uri = uri_of(result["locations"][0])
    assert urllib.parse.urlsplit(uri).path == uri
    assert urllib.parse.unquote_to_bytes(uri) == os.fsencode(ODD_NAME)
    assert r"{{0}} \[a\](b)" in result["message"]["text"]


def test_github_gives_one_annotation_for_each_diagnostic():
    assert format_diagnostics([ERROR, WARNING, REMARK], "github").split("\n") == [
        "::error title=sparse-mma-m,file=src/kernel.py,line=19,col=5::M is 64"
        "%0Asrc/kernel.py:4:9: note: allocated here"
        "%0Anote: this is a limit of JAX%0Ahelp: use 128",
        "::warning title=no-kernel::found none",
        "::notice title=sparse-mma-m,file=src/kernel.py,line=19::padded",
    ]


def test_github_makes_no_command_or_property_out_of_text():
    [line] = format_diagnostics([ODD], "github").encode().decode().splitlines()
    _, command, message = line.split("::", 2)
    properties = dict(field.split("=", 1) for field in command.removeprefix("error ").split(","))
    assert list(properties) == ["title", "file", "line", "col"]
    assert urllib.parse.unquote(properties["file"]).startswith(ODD_NAME.partition("\x1b")[0])
    assert urllib.parse.unquote(message).startswith(ODD_TEXT.partition("\x1b")[0])
    assert "\x1b" not in line


def test_text_sends_no_control_character_to_the_terminal():
    text = ODD.render(sources={ODD_NAME: "\x1b[2J = 1"})
    assert text.replace("\n", "").isprintable()
    assert text.startswith('a b,line=1::100%#?"\\\\r\\n::error::\\x1b[2Jé\\udcff.py:1:2: error: ')
    assert "    1 | \\x1b[2J = 1" in text


def test_only_files_under_the_working_directory_get_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    files = [tmp_path.resolve() / "checkout" / "a.py", tmp_path.resolve() / "checkout2" / "a.py"]
    inside, outside = (Diagnostic("r", "error", "m", str(file)) for file in files)
    uris = [uri_of(result["locations"][0]) for result in sarif_run(inside, outside)["results"]]
    assert uris == ["a.py", files[1].as_uri()]
    assert format_diagnostics([inside], "github") == "::error title=r,file=a.py::m"


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="'xml'; choose one of text, json, sarif, github"):
        format_diagnostics([], "xml")
