import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from rich.cells import cell_len
from support import GPT2, write_jsonl

import plait
from plait import Group, Slot, Spec, Take, Text, Value, _sample

MARKUP = '<script>alert(1)</script><img src=x onerror="a"> [bold red]hi[:smile:] {{ 7*7 }} &amp;'
CONTROLS = "\x1b[31m\x1b]0;title\x07\x9b\u202e\u2028\r\x08"
SPELT = r"\x1b[31m\x1b]0;title\x07\x9b\u202e\u2028\r\x08"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def odd_report(folder, word):
    """`word` is in a record, a column's name, a field's name, an answer, a skipped record and the file's name."""
    name = re.sub(r"[./{}\"]", "", word)
    record = {"text": word, "answer": word, name: [{"text": "a", "score": 1}]}
    file = write_jsonl(folder / f"{name}.jsonl", [record, record | {"answer": word + word}])
    fields = {
        name: Text("{text}: {answer}", GPT2, slots={"answer": Slot(supervise=True, choices=[word, "no"])}),
        "group": Group(Take(name), {"text": Text("{text}", GPT2), name: Value("score", "float32")}),
    }
    found = plait.inspect(file, Spec(fields), full=True)
    assert (found.to_dict()["kept"], found.to_dict()["skipped"]) == (1, 1)
    return found


def test_markup_stays_text(tmp_path):
    found, harmless = odd_report(tmp_path, MARKUP), Page(odd_report(tmp_path, "owls").to_html())
    page = Page(found.to_html())
    assert (page.tags, page.attributes) == (harmless.tags, harmless.attributes)
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert MARKUP in page.text
    assert MARKUP in found.to_text(color=False, width=400)
    assert MARKUP in found.to_text(color=True, width=400)


def test_control_characters_are_spelt_out(tmp_path):
    found = odd_report(tmp_path, f"a{CONTROLS}b")
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", found.to_text(color=True, width=400))
    for output in (found.to_text(color=False, width=400), uncoloured, Page(found.to_html()).text):
        assert output.replace("\n", "").isprintable()
        assert SPELT in output


def test_a_notebook_gets_a_fragment_whose_styles_stay_inside_it(tmp_path):
    fragment = odd_report(tmp_path, "owls")._repr_html_()
    assert Page(fragment).tags.isdisjoint({"html", "body", "meta"})
    [style] = re.findall(r"<style>(.*?)</style>", fragment, re.DOTALL)
    rules = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/|@media[^{]*\{", "", style))
    assert {selector.split()[0] for rule in rules for selector in rule.split(",")} == {".plait-report"}


def test_without_colour_brackets_say_what_made_each_token():
    spec = Spec({"lm": Text("Q:{q} A:{a}", GPT2, max_length=7, slots={"a": Slot(supervise=True)})})
    found = plait.inspect([{"q": " one two three", "a": " yes"}], spec)
    assert "‹Q:› one two✂{ three}‹ A:›⟦ yes⟧" in str(found)
    assert "⟦" not in found.to_text(color=True)


def test_long_text_is_abridged_unless_the_report_is_full():
    records, spec = [{"text": "start " + "owl " * 200 + "middle " + "owl " * 200 + "end"}], plait.recipes.text(GPT2)
    assert re.search(r"start .* \d+ more .* end", " ".join(str(plait.inspect(records, spec)).split()))
    assert "middle" not in str(plait.inspect(records, spec))
    assert "middle" in str(plait.inspect(records, spec, full=True))


@pytest.mark.parametrize("width", [40, 80, 100])
def test_the_text_fits_the_width(width):
    found = plait.inspect(_sample.path("retrieval.jsonl"), plait.recipes.retrieval(_sample.path("tokenizer")))
    assert max(map(cell_len, found.to_text(color=False, width=width).splitlines())) <= width


def run(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    command = [sys.executable, "-m", "plait", "inspect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=inherited | environment)


@pytest.fixture
def store(tmp_path):
    spec = plait.recipes.ranking(_sample.path("tokenizer"))
    return plait.prepare(_sample.path("ranking.jsonl"), spec, out=tmp_path / "store").path


def test_the_command_takes_a_raw_file_with_a_recipe_and_its_flags(tmp_path):
    recipe = ["--recipe", "retrieval", "--tokenizer", _sample.path("tokenizer"), "--query-max-length", 9]
    result = run(_sample.path("retrieval.jsonl"), *recipe, "--record", 2, "--json", "--html", tmp_path / "page.html")
    found = json.loads(result.stdout)
    assert (found["streams"][0]["limit"], [record["number"] for record in found["records"]]) == (9, [2])
    assert "Record 2" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Give --recipe NAME" in run(_sample.path("retrieval.jsonl")).stderr


@pytest.mark.newest
def test_the_command_colours_a_terminal_but_not_a_pipe_or_under_no_color(store):
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm"}
    assert "\x1b[" in run(store, **terminal).stdout
    for output in (run(store, PYTHONIOENCODING="ascii").stdout, run(store, NO_COLOR="1", **terminal).stdout):
        assert "Record 0" in output
        assert "\x1b" not in output


def test_verify_finds_a_changed_byte(store):
    assert "checksums verified" in str(plait.inspect(store, verify=True))
    column = max(store.rglob("*.npy"), key=lambda file: file.stat().st_size)
    content = column.read_bytes()
    column.chmod(0o644)
    column.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    result = run(store, "--verify")
    assert (result.returncode, result.stdout) == (1, "")
    assert "checksum" in result.stderr
