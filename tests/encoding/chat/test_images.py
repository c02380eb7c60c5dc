"""Chats with images, against the model's own processor."""

import base64
import copy
import io
import random
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pytest
import transformers
import vision
from support import SMOL, plain, tokenizer, unpadded
from vision import FAMILIES, jpeg, png

import plait
from plait import recipes

pytestmark = pytest.mark.newest
WIDE, TALL, SQUARE, TURNED = png(90, 40, 1), png(30, 70, 2), png(64, 64, 3), jpeg(100, 30, 4, orientation=6)


def message(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def user(*parts):
    return message("user", *parts)


def answer(*parts):
    return message("assistant", *parts)


CHATS = [
    [user(WIDE, "What is this?"), answer("A wide one.")],
    [user("No picture here."), answer("None.")],
    [user("Compare", TALL, "with\n", TURNED, SQUARE), answer("They differ."), user(WIDE), answer("Wide again.")],
    [message("system", "Be brief."), user("Look:\n", TURNED, "\nWell?"), answer("Turned.")],
]


def expected(processor, chats, **options):
    """What the processor makes of these chats, with each image loaded as transformers loads a file."""
    chats = list(map(copy.deepcopy, chats))
    for part in (part for chat in chats for turn in chat for part in turn["content"] if "image" in part):
        part["image"] = transformers.image_utils.load_image(vision.Image.open(io.BytesIO(part["image"])))
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "np", "processor_kwargs": {"padding": True}}
    return dict(processor.apply_chat_template(chats, **options))


def collate(spec, chats):
    return spec.collate([{"messages": chat} for chat in chats], return_tensors="np")


def assert_same(stream, wanted):
    assert stream.keys() - {"labels"} == wanted.keys()
    for key, values in wanted.items():
        np.testing.assert_array_equal(stream[key], values, err_msg=key, strict=True)


def learnt(processor, stream):
    return [processor.tokenizer.decode(row[row != -100]) for row in stream["labels"]]


@pytest.fixture(params=FAMILIES)
def processor(request):
    return vision.processor(request.param)


@pytest.fixture
def smolvlm():
    return vision.processor("smolvlm")


@pytest.fixture
def qwen():
    return vision.processor("qwen2_5_vl")


@pytest.mark.parametrize("chosen", [[0, 1, 2, 3], [1], [1, 3], [0, 1, 0]], ids=str)
def test_a_batch_is_the_processors(processor, chosen):
    chats = [CHATS[number] for number in chosen]
    batch = collate(recipes.chat(processor), chats)
    assert_same(batch, expected(processor, chats))
    assert batch.main.keys() == batch.keys()


def test_only_the_answers_are_learnt(processor):
    stop = "<end_of_utterance>" if "Idefics" in type(processor).__name__ else "<|im_end|>"
    texts = learnt(processor, collate(recipes.chat(processor), CHATS))
    answers = [["A wide one."], ["None."], ["They differ.", "Wide again."], ["Turned."]]
    assert [[turn.strip() for turn in text.split(stop)[:-1]] for text in texts] == answers


def test_images_of_any_size_have_the_processors_tokens(processor):
    rng = random.Random(0)
    sizes = [(1, 9), (9, 3), (300, 7), *((rng.randint(5, 300), rng.randint(5, 300)) for _ in range(25))]
    chats = [[user(png(*size), "Size?"), answer("Any.")] for size in sizes]
    assert_same(collate(recipes.chat(processor), chats), expected(processor, chats))


def test_the_real_smolvlm():
    processor = transformers.AutoProcessor.from_pretrained(vision.SMOLVLM)
    chats = [[user(jpeg(640, 200, orientation=8), "What?"), answer("Blocks.")]]
    assert_same(collate(recipes.chat(processor), chats), expected(processor, chats))


def test_tokens_that_depend_on_the_chats_other_images():
    """LLaVA-OneVision tiles an image only if its chat has no other."""
    base = vision.processor("llava_next")
    images = transformers.LlavaOnevisionImageProcessorPil(
        size={"height": 16, "width": 16}, image_grid_pinpoints=base.image_processor.image_grid_pinpoints
    )
    processor = vision.without_video(
        transformers.LlavaOnevisionProcessor,
        image_processor=images,
        tokenizer=base.tokenizer,
        num_image_tokens=4,
        chat_template=base.chat_template,
    )
    assert_same(collate(recipes.chat(processor), CHATS), expected(processor, CHATS))
    chat = [user(WIDE, "One?"), answer("Yes."), user(TALL, "Two?"), answer("Yes.")]
    limit = expected(processor, [chat])["input_ids"].size - 1
    with pytest.raises(plait.RecordError, match="would then give the others other tokens"):
        collate(recipes.chat(processor, max_length=limit), [chat])


def test_a_processor_whose_tokens_depend_on_the_batch_is_refused():
    processor = copy.copy(vision.processor("llava"))
    processor.image_processor = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 16}, do_center_crop=False, do_pad=True
    )
    with pytest.raises(plait.SpecError, match="cannot give exactly what LlavaProcessor gives"):
        recipes.chat(processor)


def test_a_processor_that_its_settings_do_not_describe_is_refused():
    """What `from_pretrained` was given stays in the tokenizer, and overrules the image processor."""
    processor = transformers.AutoProcessor.from_pretrained(
        vision.SMOLVLM, size={"longest_edge": 64}, do_normalize=False
    )
    processor.image_processor.do_normalize = True
    with pytest.raises(plait.SpecError, match="gives other pixel_values"):
        recipes.chat(processor)


def test_a_stream_whose_ids_alone_are_used_takes_no_processor(qwen):
    @dataclass(frozen=True)
    class Ids(plait.Field):
        chat: plait.Chat

        def reads(self):
            return {"ids": self.chat}

        def lay_out(self, stored, keys):
            return stored["ids"].pad(0)

    with pytest.raises(plait.SpecError, match=r"processor\.tokenizer"):
        plait.Spec({"ids": Ids(plait.Chat("messages", qwen))})


def test_crops_that_come_with_words():
    processor = copy.copy(vision.processor("gemma3"))
    processor.images_kwargs = processor.images_kwargs | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    batch = collate(recipes.chat(processor), CHATS)
    assert "some crops" in processor.tokenizer.decode(batch["input_ids"][0])
    assert_same(batch, expected(processor, CHATS))


ENCODED = base64.b64encode(WIDE).decode()
URL = f"data:image/png;base64,{ENCODED}"
ASKED, ANSWERED = {"type": "text", "text": "What is this?"}, {"role": "assistant", "content": "A wide one."}


def asking(part):
    return {"messages": [{"role": "user", "content": [part, ASKED]}, ANSWERED]}


FORMS = {
    "TRL": asking({"type": "image", "text": None}) | {"images": [WIDE]},
    "TRL, one image": asking({"type": "image"}) | {"image": vision.picture(90, 40, 1)},
    "TRL, plain content": {"messages": [{"role": "user", "content": "What is this?"}, ANSWERED], "images": [WIDE]},
    "TRL, a completion": {"prompt": [user(WIDE, "What is this?")], "completion": [ANSWERED]},
    "TRL, an index": asking({"type": "image", "index": 0, "max_pixels": None, "width": 90}) | {"images": [WIDE]},
    "datasets": asking({"type": "image"}) | {"images": [{"bytes": WIDE, "path": "gone.png"}]},
    "LLaMA-Factory": {"messages": [{"role": "user", "content": "<image>What is this?"}, ANSWERED], "images": [URL]},
    "Alpaca": {"instruction": "<image>What is this?", "output": "A wide one.", "images": f'["{URL}"]'},
    "LLaVA": {
        "conversations": [{"from": "human", "value": "<image>What is this?"}, {"from": "gpt", "value": "A wide one."}],
        "image": WIDE,
    },
    "OpenAI": asking({"type": "image_url", "image_url": {"url": URL, "detail": "high"}}),
    "Responses": asking({"type": "input_image", "image_url": URL}),
    "Anthropic": asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}),
    "Gemini": asking({"inlineData": {"mimeType": "image/png", "data": ENCODED}}),
    "Bedrock": asking({"image": {"format": "png", "source": {"bytes": WIDE}}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_store_an_image(smolvlm, form):
    spec, wanted = recipes.chat(smolvlm), expected(smolvlm, CHATS[:1])
    assert_same(spec.collate([FORMS[form]], return_tensors="np"), wanted)
    assert_same(next(iter(plait.Loader(plait.prepare([FORMS[form]], spec), batch_size=1, return_tensors="np"))), wanted)


def with_text(text, **columns):
    return {"messages": [{"role": "user", "content": text}, ANSWERED], **columns}


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (with_text("<image> and <image>", images=[WIDE]), "count of images is 1 .* markers .* is 2"),
        (with_text("<image>", images=[WIDE, TALL]), "count of images is 2 .* markers .* is 1"),
        (with_text("What is <image>?"), "Give the images in the column 'images'.*escape='always'"),
        (asking({"type": "image"}), "count of images is 0 .* parts"),
        (asking({"type": "image", "image": WIDE}) | {"images": [TALL]}, "count of images is 1 .* parts .* is 0"),
        (with_text("<image>", images=[WIDE], image=TALL), "both this column and 'image'"),
        (with_text("<image><image>", images=[WIDE, b"no image"]), r"images\[1\].*none of the formats"),
        (with_text("<image>", images=[png(1500, 6)]), "refuses images of 1500 by 6 pixels"),
        (asking({"type": "image", "index": 1}) | {"images": [WIDE]}, "index 1, and the count of images is 1"),
        (asking({"type": "image", "index": -1}) | {"images": [WIDE]}, "index -1"),
        (asking({"type": "image", "index": 1}) | {"images": [WIDE, TALL]}, "count of images is 2 .* parts .* is 1"),
        (asking({"type": "image", "image": WIDE, "resized_height": 28}), "'resized_height' of an image"),
        (asking({"type": "image", "image": WIDE, "caption": "Wide."}), "'caption' of an image"),
        (asking({"type": "image_url", "image_url": {"url": URL, "max_pixels": 784}}), "'max_pixels' of an image"),
        ({"messages": [user(WIDE, "<image>What?"), ANSWERED]}, "also the marker <image>.*Remove the marker"),
        (with_text("<image>", images=[[WIDE, TALL]]), "Flatten it"),
        (with_text("A \ufdd4 sign"), "noncharacter"),
        (asking({"type": "video", "video": "a.mp4"}), "reads no video or audio"),
        (asking({"type": "input_audio", "input_audio": {"data": ""}}), "reads no video or audio"),
        (with_text("<video>What?", videos=["a.mp4"]), "videos"),
        ({"prompt": "What?", "completion": "That.", "images": [WIDE]}, "as messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:Skipped 1 of 2")
def test_a_bad_record(qwen, record, problem):
    with pytest.raises(plait.RecordError, match=problem):
        recipes.chat(qwen).collate([record], return_tensors="np")
    data = plait.prepare([record, FORMS["TRL"]], recipes.chat(qwen), on_error="skip")
    [batch] = plait.Loader(data, batch_size=2, return_tensors="np")
    assert_same(batch, expected(qwen, CHATS[:1]))


@pytest.mark.parametrize(("indices", "shown"), [((1, 0), (1, 0)), ((1.0, 0, 1), (1, 0, 1)), ((None, 0), (1, 0))])
def test_a_parts_index_names_its_image(qwen, indices, shown):
    images, parts = [WIDE, TALL], [{"type": "image", "index": index} for index in indices]
    batch = recipes.chat(qwen).collate([with_text(parts, images=images)], return_tensors="np")
    assert_same(batch, expected(qwen, [[user(*(images[number] for number in shown)), answer("A wide one.")]]))


def test_a_rejected_side_has_no_images_of_its_own(qwen):
    record = with_text("<image>", rejected_response="No.", images=[WIDE], rejected_images=[TALL])
    with pytest.raises(plait.RecordError, match="share their prompt and its images") as error:
        recipes.preference(qwen).collate([record], return_tensors="np")
    assert "drop=" not in str(error.value)


@pytest.mark.parametrize("family", ["gemma3", "smolvlm"])
def test_the_template_gets_the_records_own_parts(family):
    processor = vision.processor(family)
    chats = [
        [message("system", " Be ", " brief. "), user("", WIDE, ""), answer(" Wide. ")],
        [user(" One, ", "", " two\n"), answer("Three, ", " four."), user(""), answer("Five.")],
    ]
    batch = collate(recipes.chat(processor), chats)
    assert_same(batch, expected(processor, chats))
    assert all(word in learnt(processor, batch)[1] for word in ("Three", "four", "Five"))


def test_parts_do_not_add_up_to_a_control_token(qwen):
    batch = collate(recipes.chat(qwen), [[user("a <|image", "_pad|> b"), answer("Yes.")]])
    assert qwen.image_token_id not in batch["input_ids"]


@pytest.mark.parametrize(
    "written", ["message.content", "'' + message.content", "message.content[0].text or message.content"]
)
def test_parts_are_joined_for_a_template_that_takes_no_list(qwen, written):
    template = qwen.chat_template.replace("content is string", "content is string or message.role != 'user'")
    spec = recipes.chat(qwen, chat_template=template.replace("{{ message.content }}", "{{ " + written + " }}"))
    chat = [message("system", "Be ", "brief."), user(WIDE, "What?"), answer("Wi", "de.")]
    assert_same(collate(spec, [chat]), expected(qwen, [chat]))


def test_results_that_are_put_in_order_keep_their_images(qwen):
    template = qwen.chat_template.replace("{{ '<|im_end|>", "{{ message.tool_calls or '' }}{{ '<|im_end|>")
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": {}}} for id in "ab"]

    def batch(ids, images):
        results = [{"role": "tool", "tool_call_id": id, "content": f"{id}: <image>"} for id in ids]
        chat = [user("Look."), {"role": "assistant", "tool_calls": calls}, *results, ANSWERED]
        spec = recipes.chat(qwen, chat_template=template)
        return spec.collate([{"messages": chat, "images": images}], return_tensors="np")

    assert plain(batch("ba", [TALL, WIDE]).main) == plain(batch("ab", [WIDE, TALL]).main)


def test_an_image_that_the_template_leaves_out(qwen):
    template = qwen.chat_template.replace("part.type == 'image'", "part.type == 'image' and message.role == 'user'")
    with pytest.raises(plait.RecordError, match=r"count of images is 1, and that of <\|image_pad\|>"):
        collate(recipes.chat(qwen, chat_template=template), [[user("Draw."), answer("Here:", WIDE)]])


@pytest.mark.parametrize("form", ["TRL", "LLaMA-Factory", "OpenAI"])
def test_a_tokenizer_refuses_images(form):
    with pytest.raises(plait.RecordError, match="processor in the tokenizer's place"):
        recipes.chat(tokenizer(SMOL)).collate([FORMS[form]], return_tensors="np")


def test_a_text_never_becomes_an_image_token(processor):
    token = getattr(processor.tokenizer, "image_token", processor.image_token)
    chat = [user(WIDE, f"Is {token} a token?"), answer(f"Yes, {token} is.")]
    spec = recipes.chat(processor, escape="always" if token == "<image>" else True)
    batch, id = collate(spec, [chat]), processor.tokenizer.convert_tokens_to_ids(token)
    assert (batch["input_ids"] == id).sum() == (expected(processor, CHATS[:1])["input_ids"] == id).sum()
    assert f"Is {token} a token?" in processor.tokenizer.decode(batch["input_ids"][0])
    with pytest.raises(plait.RecordError, match="only an image may give"):
        collate(recipes.chat(processor, escape=False), [[user(WIDE, "Is it?"), chat[1]]])


def test_nor_does_a_plain_string(qwen):
    with pytest.raises(plait.RecordError, match="only an image may give"):
        recipes.chat(qwen, escape=False).collate([{"prompt": "a<|image_pad|>", "completion": "b"}], return_tensors="np")


def test_a_marker_may_be_declared_text(smolvlm):
    batch = recipes.chat(smolvlm, escape="always").collate([with_text("<image> is SVG.")], return_tensors="np")
    assert smolvlm.image_token_id not in batch["input_ids"]


@pytest.mark.parametrize("supervise", ["assistant", "all"])
def test_image_tokens_are_never_labels(smolvlm, supervise):
    chat = [user(WIDE, "Turn it."), answer("Here:", TALL, "Done.")]
    batch = collate(recipes.chat(smolvlm, supervise=supervise), [chat])
    assert_same(batch, expected(smolvlm, [chat]))
    assert learnt(smolvlm, batch)[0].strip().endswith("Here:Done.<end_of_utterance>")
    assert smolvlm.image_token_id not in batch["labels"]


@pytest.mark.parametrize("system", [[], [message("system", "Be brief.")]], ids=["no system", "system"])
@pytest.mark.parametrize("first", [(WIDE, "One?"), ("One?", WIDE), (WIDE,), ("One?",)], ids=range(4))
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "llava", "gemma3"])
def test_an_exchange_takes_its_images_along(family, system, first):
    processor = vision.processor(family)
    exchanges = [[user(*first), answer("1")], [user("Two?"), answer("2")], [user(TALL, "Three?"), answer("3")]]
    exchanges.append([user("Four?", SQUARE), answer("4")])
    whole = list(chain(system, *exchanges))
    for dropped in (1, 2, 3):
        wanted = expected(processor, [list(chain(system, *exchanges[dropped:]))])
        assert_same(collate(recipes.chat(processor, max_length=wanted["input_ids"].size), [whole]), wanted)


def test_a_system_message_inside_the_first_turn_stays_apart_from_what_follows():
    """As under Gemma's template. The line breaks before its image share a token with those after the system's text."""
    processor = vision.processor("gemma3")
    template = processor.chat_template.replace("in messages", "in messages[1:]").replace(
        "{% if message.content is",
        "{% if loop.first %}{{ messages[0].content + '\n\n' }}{% endif %}{% if message.content is",
    )
    chat = [message("system", "Be brief."), user(WIDE, "One?"), answer("1"), user("Two?", TALL), answer("2")]
    batch = collate(recipes.chat(processor, chat_template=template, max_length=36), [chat])
    assert processor.tokenizer.decode(batch["input_ids"][0]).split()[1:4] == ["Be", "brief.", "Two?"]
    assert len(batch["pixel_values"]) == 1


def test_a_cut_takes_the_text_around_an_image_and_never_the_image(qwen):
    chat = [user("before " * 3000, WIDE, " after" * 3000, TALL), answer("Yes.")]
    batch, wanted = collate(recipes.chat(qwen, max_length=200), [chat]), expected(qwen, [chat])
    assert batch["input_ids"].size == 200
    assert batch["mm_token_type_ids"].sum() == wanted["mm_token_type_ids"].sum()
    assert np.array_equal(batch["pixel_values"], wanted["pixel_values"])
    assert learnt(qwen, batch) == ["Yes.<|im_end|>"]
    with pytest.raises(plait.RecordError, match="after every allowed cut"):
        collate(recipes.chat(qwen, max_length=30), [chat])


@pytest.mark.parametrize("kind", ["whole", "split", "pair"])
def test_a_cut_never_takes_all_of_a_rows_images(qwen, kind):
    def record(*first):
        prompt = [user(*first), answer("A cat."), user("Its colour?")]
        if kind == "pair":
            return {"prompt": prompt, "chosen": [answer("Black.")], "rejected": [answer("White.")]}
        return {"messages": [*prompt, answer("Black.")]}

    recipe = recipes.preference if kind == "pair" else partial(recipes.chat, turns=kind)
    records = [record(WIDE, "What is this?"), record("What purrs?")]
    with pytest.raises(plait.RecordError, match=r"without any of its images.*too_long='skip'"):
        recipe(qwen, max_length=50).collate(records, return_tensors="np")
    with pytest.warns(UserWarning, match="Skipped 1 of 2"):
        data = plait.prepare(records, recipe(qwen, max_length=50, too_long="skip"))
    assert [(each.number, each.reason) for each in data.summary.skipped_records()] == [(0, "too long")]


@pytest.mark.parametrize("cut", ["start", "end", "middle"])
@pytest.mark.parametrize("size", [30, 900])  # most of a long text is never tokenized
def test_the_texts_around_images_are_cut_as_one(qwen, cut, size):
    texts = [" one" * size, " two" * 40, " three" * size]
    chat = [user(texts[0], WIDE, texts[1], TALL, texts[2]), answer("Yes.")]
    [whole] = expected(qwen, [chat])["input_ids"]
    words = np.flatnonzero(np.isin(whole, qwen.tokenizer.encode(" one two three")))
    for keep in (66, 80):
        lost = {"start": words[:-keep], "end": words[keep:], "middle": words[keep // 2 : -keep // 2]}[cut]
        field = plait.Chat("messages", qwen, max_length=len(whole) - len(lost), slots={"user": plait.Slot(cut=cut)})
        assert plain(collate(plait.Spec({"chat": field}), [chat])["input_ids"]) == [np.delete(whole, lost).tolist()]


def test_split_turns_have_the_images_so_far(processor):
    batch = collate(recipes.chat(processor, turns="split"), [CHATS[2], CHATS[1]])
    assert_same(batch, expected(processor, [CHATS[2][:2], CHATS[2], CHATS[1]]))


def test_a_prompt_for_inference(processor):
    batch = collate(recipes.chat(processor).for_inference(max_new_tokens=4), CHATS)
    wanted = expected(processor, [chat[:-1] for chat in CHATS], add_generation_prompt=True)
    assert batch.keys() == wanted.keys()
    assert unpadded(batch) == unpadded(wanted)
    assert np.array_equal(batch["pixel_values"], wanted["pixel_values"])


def test_a_pack(processor):
    batch, wanted = collate(recipes.chat(processor, layout="packed"), CHATS), expected(processor, CHATS)
    for key in wanted.keys() - {"attention_mask"}:
        by_token = wanted[key].shape == wanted["input_ids"].shape
        assert plain(batch.main[key]) == ([list(chain(*unpadded(wanted, key)))] if by_token else plain(wanted[key]))


def pair(image):
    return {"prompt": [user(image, "Which?")], "chosen": [answer("This one.")], "rejected": [answer("No.")]}


def test_both_sides_of_a_pair_have_the_image(processor):
    by_column = {"prompt": [{"role": "user", "content": "<image>Which?"}], "chosen": "This one.", "rejected": "No."}
    batch = recipes.preference(processor).collate([pair(WIDE), by_column | {"images": [TALL]}], return_tensors="np")
    chats = [each["prompt"] + each[side] for each in (pair(WIDE), pair(TALL)) for side in ("chosen", "rejected")]
    assert_same(batch["pair"]["text"], expected(processor, chats))
