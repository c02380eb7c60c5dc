"""A recipe is made of public names, so that a user can copy its source and change it."""

import ast
import inspect
import pickle
import re
import runpy
import typing
from pathlib import Path

import pytest
from pinned import TOKENIZER, arguments_of, recipe
from support import BERT, GPT2, T5, tokenizer, unpadded

import plait
from plait import adapters, recipes


def source_of_module(name):
    return Path(inspect.getsourcefile(inspect.unwrap(getattr(recipes, name)))).read_text(encoding="utf-8")


def private_names(source):
    """Return what the source imports or reads of plait at run time, other than its public names."""
    module = ast.parse(source)
    module.body = [node for node in module.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    used = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            used.update(f"{'plait.recipes' if node.level else node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            used.add(ast.unparse(node))
    public = {f"{module.__name__}.{name}" for module in (plait, adapters) for name in module.__all__}
    return {name for name in used if "._" in name or re.fullmatch(r"plait\.[\w.]+", name)} - public


@pytest.mark.parametrize("name", recipes.__all__)
def test_a_recipes_module_uses_only_public_names(name):
    assert private_names(source_of_module(name)) == set()


@pytest.mark.parametrize("line", ["from plait._core import errors", "from . import _options", "plait.Text._limit"])
def test_a_private_name_would_be_found(line):
    assert private_names(line)


def copied(name, folder, old="", new=""):
    (folder / "mine.py").write_text(source_of_module(name).replace(old, new), encoding="utf-8")
    return runpy.run_path(str(folder / "mine.py"))[name]


@pytest.mark.parametrize("name", recipes.__all__)
def test_a_copy_of_a_recipe_gives_the_same_spec(name, tmp_path):
    assert copied(name, tmp_path)(**arguments_of(name)) == recipe(name)


def test_a_changed_copy_prepares_and_loads(tmp_path):
    two_positives = copied("retrieval", tmp_path, 'Take("positives", 1,', 'Take("positives", 2,')
    records = [{"anchor": "when", "pos": ["at night", "at dusk"], "neg": ["never"]}]
    data = plait.prepare(records, two_positives(BERT, pick="first"), out=tmp_path / "store")
    (batch,) = plait.Loader(plait.load(tmp_path / "store"), batch_size=len(data), return_tensors="np")
    assert unpadded(batch["passages"]["text"]) == tokenizer(BERT)(["at night", "at dusk", "never"]).input_ids


@pytest.mark.parametrize(
    ("name", "special_ids", "pad_id", "max_length"),
    [(BERT, [[101], [102]], 0, 512), (T5, [[], [1]], 0, 512), (GPT2, [[], []], 50256, 1024)],
)
def test_a_field_tells_what_copies_of_recipes_ask_of_its_tokenizer(name, special_ids, pad_id, max_length):
    own = plait.Text("{text}", name).tokenizer
    assert (list(own.special_ids), own.pad_id, own.max_length) == (special_ids, pad_id, max_length)


@pytest.mark.parametrize("name", recipes.__all__)
def test_a_recipe_describes_each_of_its_options_once(name):
    function = getattr(recipes, name)
    hints = typing.get_type_hints(function)
    options = hints.keys() - {"options", "return"} | typing.get_type_hints(typing.get_args(hints["options"])[0]).keys()
    described = re.findall(r"^    (\w+): ", inspect.getdoc(function).partition("\nArgs:\n")[2], re.MULTILINE)
    assert sorted(described) == sorted(options)


def test_a_recipe_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(recipes.chat)) is recipes.chat


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("retrieval", {"group_size": 0}, "group_size must be a whole number"),
        ("reranking", {"group_size": True}, "group_size must be a whole number"),
        ("reranking", {"template": "{query} {{text}}"}, "needs the passage's"),
        ("constrained", {"task": "sst"}, "task cannot be 'sst'.*'sst2'"),
        ("constrained", {"tok": BERT, "prompt": "{text}", "answers": ["\u200b", "a"]}, "gives no tokens"),
        ("multiple_choice", {"prompt": "{{question}} {#2}"}, "prompt is a template"),
        ("seq2seq", {"layout": "packed"}, "cannot keep packed records apart"),
    ],
)
def test_a_copy_keeps_the_recipes_checks(name, options, message, tmp_path):
    with pytest.raises(plait.SpecError, match=message):
        copied(name, tmp_path)(**{"tok": TOKENIZER, **options})
