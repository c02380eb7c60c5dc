"""What an over-long chat loses, and `too_long="skip"`."""

import pytest
from pinned import RECIPES, recipe
from support import BERT, SMOL, tokenizer
from templates import all_of, assistant, call, chat_tokenizer, quietly, result, rows_of, system, tool, user

import plait

LONG = "word " * 60
LAST = [user("hi"), assistant("ok")]


def row(messages, limit, tok=None, tools=None, **options):
    tok = tok or tokenizer(SMOL)
    batch, notes = all_of(
        [{"messages": messages, "tools": tools}], plait.recipes.chat(tok, max_length=limit, **options)
    )
    assert batch["input_ids"].shape[1] <= (limit or 1e9)
    return *rows_of(tok, batch)[0], notes


@pytest.mark.parametrize(
    ("gone", "kept"),
    [
        ([user(LONG), assistant(LONG)], [system("In French."), *LAST]),
        ([user(LONG), assistant(LONG)], [user("        return x"), assistant("ok")]),
        ([user("\n" + LONG), user("And?"), assistant(LONG)], LAST),
        ([assistant(LONG)], LAST),
    ],
    ids=["a later system message", "indentation", "two questions", "an opening answer"],
)
def test_a_cut_row_is_the_row_of_the_messages_that_are_left(gone, kept):
    assert row([system("S"), *gone, *kept], 50) == row([system("S"), *kept], None)


def test_a_system_message_inside_a_dropped_exchange_stays():
    messages = [system("S"), user(LONG), system("In French."), assistant(LONG), *LAST]
    assert row(messages, 50) == row([system("S"), system("In French."), *LAST], None)


def test_what_follows_the_last_supervised_turn_goes_first():
    kept = [system("S"), user("Tree?"), assistant("Oak.")]
    assert row([*kept, user(LONG), assistant("Cod.", weight=0)], 50) == row(kept, None)


def test_tools_that_a_template_sets_before_the_last_question_stay():
    template = (
        "{% for m in messages %}{{ tools | tojson if tools and loop.revindex == 2 }}"
        "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    options = {"tools": [tool()], "chat_template": template}
    assert row([user(LONG), assistant(LONG), *LAST], 100, **options) == row(LAST, None, **options)


def test_the_longest_of_the_last_exchanges_questions_is_shortened():
    text = row([system("S"), user("Document: " + LONG), user("Summarise."), assistant("ok")], 50)[0]
    assert ("word word" in text, "Summarise." in text, "Document" in text) == (True, True, False)


@pytest.mark.newest
def test_a_long_result_is_shortened_before_the_question():
    messages = [
        user("Rain?"),
        assistant("", tool_calls=[call({"town": "Oban"})]),
        result("Wet " + LONG),
        assistant("Yes."),
    ]
    text = row(messages, 180, chat_tokenizer("qwen3"))[0]
    assert all(part in text for part in ("Rain?", '{"town": "Oban"}', "Wet word", "\n</tool_response>", "Yes."))


@pytest.mark.newest
@pytest.mark.parametrize("answer", [assistant("Oak.", thinking=LONG), assistant(f"<think>\n{LONG}\n</think>\n\nOak.")])
def test_reasoning_is_shortened_and_still_closed(answer):
    (run,) = row([user("Tree?"), answer], 60, chat_tokenizer("qwen3"), cut_answer=True)[1]
    assert run.startswith("<think>\nword word")
    assert run.endswith("</think>\n\nOak.<|im_end|>")


QUESTION = "Which river on earth is the longest of all?"


def test_a_short_question_outlasts_a_long_answer():
    messages = [system("S"), user(QUESTION), assistant(LONG.strip())]
    assert QUESTION in row(messages, 50, cut_answer=True)[0]
    with pytest.raises(plait.RecordError, match="cut_answer=True"):
        row(messages, 79)


def test_an_answer_that_fits_beside_a_short_question_stays_whole():
    messages = [system("S"), user("why " * 500), assistant("so " * 200 + "ends")]
    assert row(messages, 300, cut_answer=True) == row(messages, 300)
    with pytest.raises(plait.RecordError, match=r"Raise max_length.*cut_answer=True"):
        row(messages, 240)
    text = row(messages, 240, cut_answer=True)[0]
    assert abs(text.count(" why") - text.count(" so")) <= 3


@pytest.mark.parametrize("inference", [False, True])
def test_a_long_system_message_does_not_crowd_the_question_out(inference):
    record = {"messages": [system("rule " * 200), user("why " * 100), assistant("So.")]}
    tight, roomy = (plait.recipes.chat(tokenizer(SMOL), max_length=limit) for limit in (225, 260))
    if inference:
        tight, roomy = tight.for_inference(), roomy.for_inference()
    with pytest.raises(plait.RecordError, match="Raise max_length"):
        tight.collate([record], return_tensors="np")
    assert rows_of(tokenizer(SMOL), roomy.collate([record], return_tensors="np"))[0][0].count("why") > 32


def test_sides_that_diverge_early_lose_only_from_their_common_prompt():
    def side(tree):
        return [
            system("S"),
            user(LONG),
            assistant(LONG),
            user("Tree?"),
            assistant(tree),
            user("Sure?"),
            assistant("Yes."),
        ]

    spec = plait.recipes.preference(tokenizer(SMOL), max_length=60)
    cut, _ = all_of([{"chosen": side("Oak."), "rejected": side("A long cod.")}], spec)
    left, _ = all_of(
        [{"chosen": side("Oak.")[:1] + side("Oak.")[3:], "rejected": side("")[:1] + side("A long cod.")[3:]}], spec
    )
    assert rows_of(tokenizer(SMOL), cut["pair"]["text"]) == rows_of(tokenizer(SMOL), left["pair"]["text"])


def lengthened(value):
    if isinstance(value, dict):
        return {key: inner if key == "from" else lengthened(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(lengthened, value))
    return f"{value} " * 3000 if isinstance(value, str) else value


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"pretraining", "masked_lm", "tagging", "rollouts"}))
def test_every_recipe_that_may_cut_can_skip_what_is_too_long(name):
    _, records = RECIPES[name]
    limit = {"retrieval": "passage_max_length", "ranking": "source_max_length", "seq2seq": "source_max_length"}
    spec = recipe(name, too_long="skip", **{limit.get(name, "max_length"): 200})
    data, _ = quietly(plait.prepare, [lengthened(records[0]), records[0]], spec)
    assert (data.summary.kept, data.summary.cut, data.summary.reasons) == (1, 0, {"too long": 1})
    with pytest.raises(plait.RecordError, match="too_long='skip'"):
        spec.collate([lengthened(records[0])], epoch=0)


def test_a_long_row_of_a_table_or_of_ids_is_skipped_and_other_faults_still_stop():
    corpus = [{"id": 1, "text": "owl"}, {"id": 2, "text": LONG}]
    spec = plait.recipes.retrieval(tokenizer(BERT), passage_max_length=8, too_long="skip")
    data, _ = quietly(plait.prepare, [{"query": "a", "pos": [n]} for n in (2, 1)], spec, tables={"corpus": corpus})
    assert (len(data), data.summary.reasons) == (1, {"too long": 1})
    with pytest.raises(plait.RecordError, match="no usable row with the id '3'"):
        plait.prepare([{"query": "a", "pos": [3]}], spec, tables={"corpus": corpus})
    spec = plait.Spec({"ids": plait.Tokens(max_length=2, too_long="skip")})
    assert len(quietly(plait.prepare, [{"input_ids": [1, 2]}, {"input_ids": [1, 2, 3]}], spec)[0]) == 1


def test_an_ending_that_only_one_side_has_costs_the_other_nothing():
    record = {"prompt": [system("S"), user(QUESTION)], "chosen": [assistant("Nile.")], "rejected": [assistant("Oak.")]}
    spec = plait.recipes.preference(tokenizer(SMOL), max_length=50)
    cut, whole = (all_of([record | {"chosen": record["chosen"] + tail}], spec)[0] for tail in ([user(LONG)], []))
    assert rows_of(tokenizer(SMOL), cut["pair"]["text"]) == rows_of(tokenizer(SMOL), whole["pair"]["text"])


INLINE_CALL = assistant(f'<tool_call>\n{{"name": "weather", "arguments": {{"town": "{LONG}"}}}}\n</tool_call>')


@pytest.mark.parametrize("rest", [[], [user("<tool_response>\nWet.\n</tool_response>"), assistant("Yes.")]])
def test_a_call_in_a_text_is_neither_shortened_nor_separated_from_its_result(rest):
    with pytest.raises(plait.RecordError, match="after every allowed cut"):
        row([system("S"), user("Rain?"), INLINE_CALL, *rest], 70, cut_answer=True)
