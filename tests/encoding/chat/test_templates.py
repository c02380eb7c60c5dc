"""Random chats on every template that TRL ships, checked against one rule.

The rule: a turn is all that the model would have to generate, from the end of the generation prompt through its stop
token, and every text is in the row, cut or refused. The oracles render a chat's beginnings with transformers.
"""

import os
import random
import re
from dataclasses import dataclass, field
from itertools import count

import pytest
from support import sentence
from templates import NAMES, assistant, call, chat_tokenizer, learnt_runs, result, system, tool, user

import plait

pytestmark = pytest.mark.newest
CHATS = int(os.environ.get("PLAIT_TEST_CHATS", 8))  # for each template
DROPPABLE = ["reasoning", "system", "text"]


@dataclass
class Chat:
    """A random chat. Each text holds a unique word by which it is found, and `words` lists those for each message."""

    rng: random.Random
    messages: list = field(default_factory=list)
    words: list = field(default_factory=lambda: [[]])
    texts: dict = field(default_factory=dict)
    tools: list | None = None

    def __post_init__(self):
        self._numbers = count(100)
        rng, has_calls = self.rng, self.rng.random() < 0.5
        self.tools = [tool()] if has_calls and rng.random() < 0.7 else None
        if rng.random() < 0.4:
            self.add(system(self.text()))
        for exchange in range(rng.randint(1, 4)):
            if exchange and rng.random() < 0.1:
                self.add(system(self.text()))
            for _ in range(1 + (rng.random() < 0.1)):
                self.add(user(rng.choice(["", "", "", "    "]) + self.text()))
            for _ in range(rng.choice([0, 1, 1, 2]) * has_calls):
                self.add_calls(rng.choice([1, 1, 1, 2]))
            self.add(self.answer(self.text() if rng.random() < 0.95 else "", may_be_off=True))
        self.messages[-1].pop("loss", None)
        self.words.pop()

    def text(self):
        self.words[-1].append(word := f"W{next(self._numbers)}Z")
        self.texts[word] = f"{self.rng.choice(['', '42 '])}{word} {sentence(self.rng, 1, 6)}"
        return self.texts[word]

    def add(self, message):
        self.messages.append(message)
        self.words.append([])

    def answer(self, text, may_be_off=False, **rest):
        kind = self.rng.choice(["plain", "plain", "key", "tags"])
        if kind == "key":
            rest["reasoning_content"] = self.text()
        elif kind == "tags" and not rest:
            text = f"<think>\n{self.text()}\n</think>\n\n{text}"
        return assistant(text, **rest, **({"loss": False} if may_be_off and self.rng.random() < 0.15 else {}))

    def add_calls(self, number):
        calls = [call({"town": self.text()} if self.rng.random() < 0.7 else {"days": 3}) for _ in range(number)]
        self.add(self.answer(self.text() if self.rng.random() < 0.3 else "", tool_calls=calls))
        for _ in calls:
            self.add(result(self.text() if self.rng.random() < 0.9 else ""))

    @property
    def record(self):
        return {"messages": self.messages, "tools": self.tools}

    def is_learnt(self, number):
        return self.messages[number]["role"] == "assistant" and "loss" not in self.messages[number]


def theirs(tok, chat, messages, **options):
    """Render with transformers. Return None if it refuses the chat, or shows none of its texts."""
    try:
        text = tok.apply_chat_template(messages, tools=chat.tools, tokenize=False, **options)
    except Exception:
        return None
    return text if re.search(r"W\d+Z", text) else None


def ours(spec, chat):
    """Return plait's ids and labels, or None if plait refuses the chat because of its template."""
    try:
        batch = spec.collate([chat.record], return_tensors="np")
    except plait.RecordError as error:
        has_empty_answer = any(not (each["content"] or "tool_calls" in each) for each in chat.messages)
        if not re.search("would drop|refuses|every allowed cut" + "|no telling" * has_empty_answer, error.problem):
            raise
        return None
    return batch["input_ids"][0].tolist(), batch.get("labels", batch["input_ids"])[0].tolist()


def chats_for(name):
    for seed in range(CHATS):
        yield Chat(random.Random(f"{name} {seed}"))


def check_words(tok, chat, ids, labels, is_accepted):
    text, learnt = tok.decode(ids), "".join(learnt_runs(tok, ids, labels))
    for number, words in enumerate(chat.words):
        for word in words:
            is_history = chat.messages[number]["role"] == "assistant" and not chat.is_learnt(number)
            assert word in text or is_history or not is_accepted, f"{word} is lost without a word"
            assert word not in text or (word in learnt) == chat.is_learnt(number), f"{word} in {learnt!r}"


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    """Give each template's name. A fixture makes its tests run one after another, while it is still compiled."""
    return request.param


def test_turns_run_from_the_generation_prompt_through_the_stop_token(name):
    tok, accepted = chat_tokenizer(name), 0
    spec, strict = plait.recipes.chat(tok, allow_dropped=DROPPABLE), plait.recipes.chat(tok)
    for chat in chats_for(name):
        if not (row := ours(spec, chat)):
            continue
        accepted += 1
        (ids, labels), expected = row, theirs(tok, chat, chat.messages)
        check_words(tok, chat, ids, labels, is_accepted=bool(ours(strict, chat)))
        if expected and all(part in expected for part in re.findall(r"W\d+Z|days", tok.decode(ids))):
            assert tok(expected, add_special_tokens=False)["input_ids"] in (ids, ids[:-1])

        for number in filter(chat.is_learnt, range(len(chat.messages))):
            prompt = theirs(tok, chat, chat.messages[:number], add_generation_prompt=True) or ""
            start = tok(prompt, add_special_tokens=False)["input_ids"]
            if start and ids[: len(start)] == start and not prompt[-1:].endswith(" "):
                assert (labels[len(start) - 1], labels[len(start)]) == (-100, ids[len(start)]), tok.decode(ids)
        runs = learnt_runs(tok, ids, labels)
        for run in runs[-1:] if "gemma" in name else runs:  # it ends no text that stands beside a call
            assert run.endswith((*tok.all_special_tokens, "</assistant>")), tok.decode(ids)

        asked = ours(spec.for_inference(), chat)
        if asked and ids[: len(asked[0])] == asked[0]:
            assert labels[len(asked[0])] != -100
        elif asked:
            findings = plait.inspect([chat.record], spec).to_dict()["findings"]
            assert any("prompt" in finding for finding in findings), (tok.decode(asked[0]), tok.decode(ids))
    assert accepted or spec.collate([{"messages": [user("Tree?"), assistant("Oak.")]}])


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("_training")])
def test_the_turns_found_without_a_templates_tags_are_those_that_they_mark(name):
    tok = chat_tokenizer(name)
    untagged = re.sub(r"(\{%-?\s*)(end)?generation", r"\1\2with", tok.chat_template)
    specs = [plait.recipes.chat(tok, chat_template=each, allow_dropped=DROPPABLE) for each in (None, untagged)]
    for chat in chats_for(name):
        with_tags, without = (ours(spec, chat) for spec in specs)
        assert without in (with_tags, None)


def test_a_cut_deletes_whole_messages_or_shortens_the_last_exchange(name):
    tok = chat_tokenizer(name)
    uncut = plait.recipes.chat(tok, allow_dropped=DROPPABLE)
    for chat in list(chats_for(name))[: CHATS // 2]:
        if not (whole := ours(uncut, chat)):
            continue
        limit = len(whole[0]) - chat.rng.randint(1, min(120, len(whole[0]) // 2))
        spec = plait.recipes.chat(tok, max_length=limit, cut_answer=chat.rng.random() < 0.5, allow_dropped=DROPPABLE)
        if not (row := ours(spec, chat)):
            continue
        (ids, labels), remaining = row, iter(zip(*whole, strict=True))
        assert len(ids) <= limit
        assert all(pair in remaining for pair in zip(ids, labels, strict=True)), "not a deletion"
        assert learnt_runs(tok, ids, labels)[-1].endswith((*tok.all_special_tokens, "</assistant>"))

        before, text = tok.decode(whole[0]), tok.decode(ids)
        roles = [message["role"] for message in chat.messages]
        for role, words in zip(roles, chat.words, strict=True):
            assert role != "system" or (words[0] in text) == (words[0] in before)
        assert ("Tells the weather" in text) == ("Tells the weather" in before)
        shown = [n for n, words in enumerate(chat.words) if any(word in text for word in words)]
        first = next((n for n in shown if roles[n] == "user"), len(roles))
        kept = [n for n, role in enumerate(roles) if n >= first or role == "system"]
        texts = [chat.texts[word] for n in kept for word in chat.words[n] if word in before]
        is_shortened = not all(whole_text in text for whole_text in texts) or roles[first - 1 : first] == ["user"]
        remembers_calls = name.startswith("deepseek") and "tool" in roles  # it writes only a chat's first call in full
        if 1 < first < len(roles) and not (is_shortened or remembers_calls or "system" in roles[1:]):
            chat.messages = [chat.messages[n] for n in kept]
            assert tok.decode(ours(uncut, chat)[0]).split() == text.split()
