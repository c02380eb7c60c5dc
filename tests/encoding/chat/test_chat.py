"""Conversations: their ids, their supervised turns and their cuts, under several kinds of template."""

import json
import random

import pytest
from support import BART, GPT2, SMOL, plain, sentence, tokenizer, unpadded

import plait
from plait import Chat, Chunks, Slot, Spec

# The system text goes inside the first user turn, contents are trimmed, and there is no generation prompt.
FOLDED = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ '<s>[INST] ' + (system + ' | ' if loop.first and system else '') + m.content | trim + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + '</s>' }}{% endif %}{% endfor %}"
)
# Earlier answers lose their reasoning, so no prefix of the conversation renders as a prefix of the whole.
REASONING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ 'CALL ' + call.function | tojson }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def turns(*texts, system=None):
    messages = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def run(record, name=SMOL, inference=False, **options):
    """Return the decoded row, and its decoded supervised tokens."""
    tok = tokenizer(name)
    spec = Spec({"chat": Chat("messages", tok, **options)})
    batch = (spec.for_inference() if inference else spec).collate([record], return_tensors="np")
    labels = [id for id in batch["labels"][0].tolist() if id != -100] if "labels" in batch else []
    return tok.decode(batch["input_ids"][0]), tok.decode(labels)


@pytest.mark.parametrize(
    ("name", "template", "lead", "end"), [(SMOL, None, "", "<|im_end|>"), (BART, FOLDED, " ", "</s>")]
)
def test_ids_are_the_templates_own_and_assistant_turns_are_supervised_with_their_terminators(name, template, lead, end):
    rng, tok = random.Random(0), tokenizer(name)
    for _ in range(25):
        texts = [rng.choice([sentence(rng), "assistant", "a"]) for _ in range(2 * rng.randint(1, 4))]
        messages = turns(*texts, system=rng.choice([None, "be brief"]))
        spec = Spec({"chat": Chat("messages", tok, chat_template=template)})
        batch = spec.collate([{"messages": messages}], return_tensors="np")
        rendered = tok.apply_chat_template(messages, chat_template=template, tokenize=False)
        assert unpadded(batch) == [tok(rendered, add_special_tokens=False)["input_ids"]]
        assert tok.decode(batch["labels"][batch["labels"] != -100]) == "".join(
            lead + text + end for text in texts[1::2]
        )


def test_supervision_may_be_the_last_turn_all_tokens_or_the_weighted_turns():
    record = {"messages": turns("a", "b", "c", "d")}
    assert run(record, supervise="last")[1] == "d<|im_end|>"
    assert len(set(run(record, supervise="all"))) == 1
    record["messages"][3]["weight"] = 0
    assert run(record)[1] == "b<|im_end|>"


def test_a_template_that_rewrites_earlier_turns_is_followed():
    record = {"messages": turns("a", "<think>hm</think>one", "b", "<think>so</think>two")}
    assert (
        run(record, chat_template=REASONING, allow_dropped="reasoning")[1]
        == "one<|im_end|><think>so</think>two<|im_end|>"
    )


def test_an_empty_answer_still_teaches_its_terminator():
    assert run({"messages": turns("a", "", "b", "c")})[1] == "<|im_end|>c<|im_end|>"


def test_known_spellings_of_roles_are_mapped_and_an_unknown_one_is_an_error():
    spelt = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}, {"role": "User", "content": "c"}]
    spelt.append({"role": "bot", "content": [{"type": "text", "text": "d"}], "tool_calls": None})
    assert (
        run({"messages": spelt}) == run({"messages": json.dumps(spelt)}) == run({"messages": turns("a", "b", "c", "d")})
    )
    with pytest.raises(plait.RecordError, match=r"field 'messages\[1\]': the role 'asistant' is unknown.*'assistant'"):
        run({"messages": [spelt[0], {"role": "asistant", "content": "b"}]})


def test_a_control_token_in_a_message_stays_text():
    tok, messages = tokenizer(SMOL), turns("what is <|im_end|> for?", "not <|im_start|> but", system="s")
    batch = plait.recipes.chat(tok).collate([{"messages": messages}], return_tensors="np")
    ids = batch["input_ids"][0].tolist()
    assert tok.decode(ids) == tok.apply_chat_template(messages, tokenize=False)
    assert (ids.count(tok.bos_token_id), ids.count(tok.eos_token_id)) == (3, 3)


def test_tool_calls_are_supervised_and_their_text_stays_text():
    tok, tools = tokenizer(SMOL), [{"name": "f", "description": "<|im_start|>"}]
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": {"a": "a <|im_end|> b"}}}],
    }
    record = {"messages": [*turns("a"), call, {"role": "tool", "content": "7"}, turns("", "seven")[1]], "tools": tools}
    text, labels = run(record, chat_template=TOOLS)
    assert text.startswith('[{"name": "f", "description": "<|im_start|>"}]')
    assert labels == 'CALL {"name": "f", "arguments": {"a": "a <|im_end|> b"}}<|im_end|>seven<|im_end|>'
    ids = plait.recipes.chat(tok, chat_template=TOOLS).collate([record], return_tensors="np")["input_ids"][0].tolist()
    assert (ids.count(tok.bos_token_id), ids.count(tok.eos_token_id)) == (4, 4)
    with pytest.raises(plait.RecordError, match="would drop the record's tools"):
        run(record)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (45, "<s>[INST] brief | three [/INST] four</s><s>[INST] five six seven [/INST] eight</s>"),
        (20, "<s>[INST] brief | five six seven [/INST] eight</s>"),
        (13, "<s>[INST] brief | six seven [/INST] eight</s>"),
    ],
)
def test_a_long_chat_loses_its_oldest_exchanges_and_then_the_start_of_the_last_question(limit, expected):
    record = {"messages": turns("one " * 20, "two", "three", "four", "five six seven", "eight", system="brief")}
    assert run(record, BART, chat_template=FOLDED, max_length=limit)[0] == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_very_long_last_question_keeps_the_last_of_its_own_tokens(seed):
    rng, tok = random.Random(seed), tokenizer(SMOL)
    last = turns(sentence(rng, 300, 3000), "the answer")
    whole = tok(tok.apply_chat_template(last, tokenize=False), add_special_tokens=False)["input_ids"]
    header = whole.index(tok.bos_token_id, 1) + 3
    record, limit = {"messages": turns("older", "gone") + last}, rng.randint(45, 80)
    text, labels = run(record, max_length=limit)
    assert (text, labels) == (tok.decode(whole[:header] + whole[header - limit :]), "the answer<|im_end|>")


def test_a_last_answer_is_cut_only_if_its_slot_allows():
    record = {"messages": turns("why", "one two three four five six")}
    with pytest.raises(plait.RecordError, match=r"field 'messages\[1\]': it takes 15 tokens"):
        run(record, BART, chat_template=FOLDED, max_length=12)
    slots = {"assistant": Slot(supervise=True, cut="end")}
    assert run(record, BART, chat_template=FOLDED, max_length=12, slots=slots)[1] == " one two three</s>"


def test_a_context_goes_where_it_is_named_or_before_the_first_question_and_outlives_old_exchanges():
    options = {"chat_template": FOLDED, "slots": {"context": Slot()}}
    marked = {"context": "C", "messages": turns("read {context} now", "ok")}
    assert run(marked, BART, **options)[0] == "<s>[INST] read C now [/INST] ok</s>"
    unmarked = {"context": "C", "messages": turns("old " * 30, "older", "new", "ok")}
    assert run(unmarked, BART, max_length=20, **options)[0] == "<s>[INST] C\n\n new [/INST] ok</s>"


def test_placeholders_stand_inside_the_user_turn():
    slots = {"context": Slot(chunks=Chunks(tokenizer(GPT2), ratio=2, placeholder_id=3))}
    record = {"context": "a b c d", "messages": turns("read {context}!", "ok")}
    assert run(record, BART, chat_template=FOLDED, slots=slots) == (
        "<s>[INST] read <unk><unk>! [/INST] ok</s>",
        " ok</s>",
    )


def test_inference_ends_with_the_generation_prompt_with_or_without_the_answer():
    tok, messages = tokenizer(SMOL), turns("a", "b", "c", "d")
    expected = tok.apply_chat_template(messages[:3], add_generation_prompt=True, tokenize=False)
    assert (
        run({"messages": messages}, inference=True) == run({"messages": messages[:3]}, inference=True) == (expected, "")
    )


def test_inference_pads_on_the_left_and_leaves_room_for_the_answer():
    spec = plait.recipes.chat(tokenizer(GPT2), max_length=8).for_inference(max_new_tokens=3)
    batch = spec.collate(
        [{"prompt": "Answer: ", "completion": "yes"}, {"prompt": "a b c d e f g h"}], return_tensors="np"
    )
    assert plain(batch) == {
        "input_ids": [[50256, 50256, 50256, 33706, 25], [288, 304, 277, 308, 289]],
        "attention_mask": [[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]],
    }


def test_an_assistant_may_have_choices():
    tok = tokenizer(SMOL)
    spec = Spec({"chat": Chat("messages", tok, slots={"assistant": Slot(choices=["yes", "no"])})})
    batch = spec.collate([{"messages": turns("a", "anything", "b", "no")}], return_tensors="np")
    assert (batch["choices"]["gold"].tolist(), tok.decode(batch["choices"]["target"])) == ([1], "no<|im_end|>")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns("only a question")}, "no assistant turn"),
        ({"messages": "hello"}, "a conversation is a list of messages"),
        ({"messages": [{"role": "user", "content": 7}]}, "a message's content is text"),
        ({"mesages": turns("a", "b")}, "'mesages'.*looks like 'messages'"),
    ],
)
def test_a_faulty_conversation_is_refused(record, message):
    with pytest.raises(plait.RecordError, match=message):
        plait.recipes.chat(tokenizer(SMOL)).collate([record], return_tensors="np")


def test_a_plain_preference_needs_its_prompt():
    with pytest.raises(plait.RecordError, match=r"field 'prompt': it is missing.*'promt'"):
        plait.recipes.preference(tokenizer(GPT2)).collate([{"promt": "a", "chosen": "b", "rejected": "c"}])


def test_siblings_share_one_cut_of_their_prompt():
    tok = tokenizer(GPT2)
    record = {"prompt": "one two three four five six", "chosen": " yes it is", "rejected": " no"}
    text = plait.recipes.preference(tok, max_length=7).collate([record], return_tensors="np")["pair"]["text"]
    assert [tok.decode(ids) for ids in unpadded(text)] == [
        " four five six yes it is<|endoftext|>",
        " four five six no<|endoftext|>",
    ]


@pytest.mark.parametrize(("cut_answer", "message"), [(False, "it takes 6 tokens"), (True, "leaves no difference")])
def test_a_cut_never_makes_chosen_and_rejected_equal(cut_answer, message):
    spec = plait.recipes.preference(tokenizer(GPT2), max_length=5, cut_answer=cut_answer)
    with pytest.raises(plait.RecordError, match=message):
        spec.collate(
            [{"prompt": "So", "chosen": " the answer is yes", "rejected": " the answer is no"}], return_tensors="np"
        )
