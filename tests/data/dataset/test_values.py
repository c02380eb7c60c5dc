"""Values that are added to a prepared dataset reach the records and members that they were computed for."""

import pickle
import random

import numpy as np
import pytest
from lengths import loader
from support import BERT, GPT2, WORDS, write_jsonl

import plait
from plait import Group, Spec, Take, Tokens, Value

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def spec_of(count=None, **options):
    members = {"text": Tokens("ids"), "score": Value("score", "float32", optional=True)}
    takes = [Take("best", 1), Take("others", count, sort="-rank", **options)]
    return Spec({"a": Tokens("a"), "g": Group(takes, members)})


def prepared(spec, seed=0):
    """Each row's first token is unlike all others. Record 2 is skipped."""
    rng, ids = random.Random(seed), iter(range(1000 * seed + 1, 10**6))

    def member():
        return {"ids": [next(ids)], "rank": rng.random()}

    rows = [{"a": [next(ids)], "best": member(), "others": [member() for _ in range(n % 5)]} for n in range(20)]
    return plait.prepare([*rows[:2], {}, *rows[2:]], spec, on_error="skip")


def of_records(batch):
    return batch["a"]["input_ids"][:, 0] / 2


def epochs_of_members(batch):
    return batch["g"]["text"]["input_ids"][:, 0] / 2


def collected(data, fn, **options):
    return plait.collect(loader(data, batch_size=3, seed=4), fn, **options)


def assert_in_place(data, name="teacher"):
    batches = loader(data, batch_size=4, seed=9)
    for batch in [*batches, *batches]:
        np.testing.assert_array_equal(batch["g"][name], epochs_of_members(batch))


@pytest.mark.parametrize("form", [list, plait.Outputs.stack, lambda outputs: outputs])
def test_a_records_value_follows_it_through_views(form):
    def weighted(seed):
        data = prepared(spec_of(2, pick="random"), seed)
        return data.with_values({"weight": form(collected(data, of_records))})

    view = plait.concat([weighted(0).select([9, 1, 9, 4]), weighted(1)]).split(0.2)[0]
    for batch in loader(view, batch_size=4):
        np.testing.assert_array_equal(batch["weight"], of_records(batch))
    assert [value["name"] for value in plait.inspect(view).to_dict()["values"]] == ["weight", "g.score", "g.score"]


@pytest.mark.parametrize("options", [{}, {"count": 2}, {"count": 9, "pick": "random"}, {"count": 5, "short": "repeat"}])
def test_members_values_go_back_to_their_members_in_whatever_order_a_batch_had_them(options):
    data = prepared(spec_of(**options))
    assert_in_place(data.with_values({"teacher": collected(data, epochs_of_members, group="g")}, group="g"))


def test_values_from_all_members_serve_any_draw_and_those_from_one_draw_do_not():
    drawing = spec_of(2, pick="random")
    data = prepared(drawing)
    scores = collected(data.with_spec(spec_of()), epochs_of_members, group="g")
    assert_in_place(plait.concat([data.with_values({"teacher": scores}, group="g")] * 2).select([30, 4, 5, 7]))
    with pytest.raises(plait.Error, match="no value for some members"):
        data.with_values({"teacher": collected(data, epochs_of_members, group="g")}, group="g")
    fixed = data.with_spec(spec_of(2))
    with pytest.raises(plait.Error, match="no value for some members"):
        fixed.with_values({"teacher": collected(fixed, epochs_of_members, group="g")}, group="g").with_spec(drawing)


@pytest.mark.parametrize("form", [list, plait.Outputs.stack])
def test_plain_lists_are_taken_only_where_their_order_is_clear(form):
    fixed, everything = prepared(spec_of(2)), prepared(spec_of())
    assert_in_place(fixed.with_values({"teacher": form(collected(fixed, epochs_of_members, group="g"))}, group="g"))
    in_file_order = form(collected(prepared(spec_of().for_inference()), epochs_of_members, group="g"))
    assert_in_place(fixed.with_values({"teacher": in_file_order}, group="g"))
    with pytest.raises(plait.Error, match="in the file's order or in a batch's"):
        everything.with_values({"teacher": form(collected(everything, epochs_of_members, group="g"))}, group="g")


def test_a_value_of_the_spec_can_be_replaced_and_is_then_nowhere_missing():
    data = prepared(spec_of())
    data = data.with_values({"score": collected(data, epochs_of_members, group="g")}, group="g")
    assert_in_place(data, "score")
    assert data[0]["g"]["score_mask"].all()


def test_types_and_vectors_are_kept():
    torch = pytest.importorskip("torch")
    values = {"a1": [1.5] * 21, "a2": [True] * 21, "a3": torch.ones(21, 3).bfloat16(), "a4": np.arange(21.0)}
    batch = prepared(spec_of()).with_values(values)[5]
    assert [batch[name].dtype for name in values] == [torch.float32, torch.bool, torch.float32, torch.float64]
    assert (batch["a3"].shape, batch["a4"].item()) == ((1, 3), 5)


@pytest.mark.parametrize(
    ("values", "group", "message"),
    [
        ({"w": [1] * 20}, None, "each of the 21 records, skipped ones included"),
        ({"w": [None] + [1] * 20}, None, "None for record 0"),
        ({"w": [1] * 20 + [float("nan")]}, None, "NaN for record 20"),
        ({"w": [1e50] * 21}, None, "too large for float32"),
        ({"w": ["a"] * 21}, None, "must hold numbers"),
        ({"w": [[1]] + [[1, 2]] * 20}, None, "of one shape"),
        ({"a": [1] * 21}, None, "holds 'a' already"),
        ({"w": [1] * 21}, "g", "a list for each record"),
        ({"w": [[1, 2]] * 21}, "g", "2 values for record 0"),
        ({"w": [[1]] * 21}, "h", "no group 'h'"),
    ],
)
def test_values_that_do_not_fit_are_refused(values, group, message):
    with pytest.raises(plait.Error, match=message):
        prepared(spec_of()).with_values(values, group=group)


def test_datasets_with_unlike_values_are_not_joined():
    data = prepared(spec_of())
    with pytest.raises(plait.SpecError, match="unlike added values"):
        plait.concat([data, data.with_values({"weight": [1] * 21})])


@pytest.mark.parametrize(("fn", "group"), [(of_records, None), (epochs_of_members, "g")])
def test_values_that_were_collected_from_other_records_are_refused(fn, group):
    data = prepared(spec_of())
    for source, target in [(prepared(spec_of(), 1), data), (data.select([0, 6]), data.select([6, 0]))]:
        with pytest.raises(plait.Error, match="collected from other records"):
            target.with_values({"teacher": collected(source, fn, group=group)}, group=group)


def test_a_teacher_may_read_the_same_source_under_another_spec():
    scores = collected(prepared(spec_of().for_inference()), epochs_of_members, group="g")
    assert_in_place(prepared(spec_of(2, pick="random")).with_values({"teacher": scores}, group="g"))


def test_a_split_goes_by_an_added_value():
    rest, part = prepared(spec_of()).with_values({"fold": np.arange(21) % 4}).split(0.25, by="fold")
    assert not set(rest.origins % 4) & set(part.origins % 4)


def test_values_stay_with_the_lists_that_they_were_collected_from():
    def group(*columns):
        return Group([Take(column) for column in columns], {"text": Tokens("ids")})

    rows = [{"better": [{"ids": [2]}], "worse": [{"ids": [4]}]}]
    one, swapped = (
        plait.prepare(rows, Spec({"g": group(*order)})) for order in (("better", "worse"), ("worse", "better"))
    )
    outputs = collected(one, epochs_of_members, group="g")
    assert_in_place(one.with_values({"teacher": outputs}, group="g"))
    with pytest.raises(plait.Error, match="collected from other members"):
        swapped.with_values({"teacher": outputs}, group="g")
    both = plait.prepare(rows, Spec({"g": group("better"), "h": group("worse")}))
    with pytest.raises(plait.Error, match="collected from other members"):
        both.with_values({"teacher": collected(both, epochs_of_members, group="g")}, group="h")


def test_the_value_that_members_are_sorted_by_is_not_replaced():
    members = {"text": Tokens("ids"), "score": Value("quality", "float32")}
    rows = [{"m": [{"ids": [2], "quality": 1}, {"ids": [4], "quality": 2}]}]
    data = plait.prepare(rows, Spec({"g": Group(Take("m", sort="-quality"), members)}))
    outputs = collected(data, epochs_of_members, group="g")
    assert_in_place(data.with_values({"teacher": outputs}, group="g"))
    with pytest.raises(plait.Error, match="sorted by 'score'"):
        data.with_values({"score": outputs}, group="g")


def of_lengths(lengths, **layout):
    rows = [{"a": [number + 1] * length} for number, length in enumerate(lengths)]
    return plait.prepare(rows, Spec({"a": Tokens("a", max_length=8, **layout)}, main="a"))


WIDTHS = [
    ([3, 8, 5], {}, 3),  # one batch
    ([3, 8, 5], {}, 1),
    ([3, 8, 5], {"width": 8}, 2),
    ([3, 7, 5], {"pad_to_multiple_of": 8, "padding_side": "left"}, 1),
    ([8, 9, 10], {}, 2),  # all are cut
    ([8, 8], {"layout": "packed"}, 1),
]


@pytest.mark.parametrize(("lengths", "layout", "size"), WIDTHS)
def test_outputs_for_each_token_are_refused_and_vectors_of_the_same_size_are_not(lengths, layout, size):
    data = of_lengths(lengths, **layout)

    def add(fn):
        return data.with_values({"t": pickle.loads(pickle.dumps(plait.collect(loader(data, batch_size=size), fn)))})

    for change in (np.sqrt, lambda ids: ids[:, 1:], lambda ids: ids[..., None] * np.ones(3), np.ndarray.tolist):
        with pytest.raises(plait.Error, match=r"an entry for each token.*per='label'"):
            add(lambda batch: change(batch["input_ids"]))  # noqa: B023
    for hidden in (7, 8):
        view = add(lambda batch: batch["input_ids"].max(1)[:, None] * np.ones(hidden))  # noqa: B023
        assert next(iter(loader(view.select([1]), batch_size=1)))["t"].tolist() == [[2] * hidden]


def test_members_outputs_for_each_token_are_refused():
    rows = [{"m": [{"ids": [1, 2]}, {"ids": [3, 4, 5][:length]}]} for length in (1, 3)]
    data = plait.prepare(rows, Spec({"g": Group(Take("m"), {"text": Tokens("ids")})}))
    with pytest.raises(plait.Error, match="an entry for each token"):
        data.with_values({"t": collected(data, lambda batch: batch["g"]["text"]["input_ids"], group="g")}, group="g")


def test_a_function_is_tried_again_only_for_with_values_and_one_that_then_fails_is_refused():
    data, calls = of_lengths([3, 8]), []

    def fn(batch):
        calls.append(batch)
        return batch["input_ids"] @ np.eye(8)

    outputs = collected(data, fn)
    assert len(calls) == 1
    with pytest.raises(plait.Error, match=r"may be for each token.*list\(outputs\)"):
        data.with_values({"t": outputs})
    data.with_values({"t": list(outputs)})


def test_a_teacher_may_read_a_table_from_its_file_and_a_student_from_a_prepared_corpus(tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [{"id": n, "text": word} for n, word in enumerate(WORDS)])
    other = write_jsonl(tmp_path / "other.jsonl", [{"id": n, "text": word} for n, word in enumerate(WORDS[::-1])])
    rows = [{"query": WORDS[n], "pos": [n], "neg": [n + 1, n + 2]} for n in range(4)]
    teacher = plait.prepare(rows, plait.recipes.retrieval(GPT2, group_size=3), tables={"corpus": corpus})
    scores = collected(teacher.select([2, 0]), lambda batch: batch["passages"]["role"], group="passages")

    def student(table):
        spec = plait.recipes.retrieval(BERT, group_size=3)
        data = plait.prepare(rows, spec, tables={"corpus": plait.prepare(table, spec.only("passages.text"))})
        return plait.load(data.path).with_values({"weight": [1] * 4}).select([2, 0])

    for batch in loader(student(corpus).with_values({"teacher": scores}, group="passages"), batch_size=2):
        np.testing.assert_array_equal(batch["passages"]["teacher"], batch["passages"]["role"])
    with pytest.raises(plait.Error, match="collected from other records"):
        student(other).with_values({"teacher": scores}, group="passages")
