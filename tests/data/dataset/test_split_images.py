"""Records that share an image stay on one side of a split."""

import numpy as np
import pytest
from pictures import clip
from support import BERT, tokenizer
from vision import png, processor

import plait

pytestmark = pytest.mark.newest

IMAGES = [png(40, 40, seed) for seed in range(12)]


def turns(question, *later):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate((question, *later))
    ]


def sides(data, **options):
    """Return the records' numbers on each side."""
    return [set(side.origins.tolist()) for side in data.split(0.3, **options)]


def shared(data, **options):
    """Return the images on both sides, where record `n` has image `n % 12`."""
    return set.intersection(*({number % 12 for number in side} for side in sides(data, **options)))


@pytest.fixture(scope="module", params=["chat", "turns", "pair"])
def chats(request):
    own = processor("qwen2_5_vl")
    if request.param == "pair":
        spec = plait.recipes.preference(own)
        records = [{"prompt": turns(f"q{n}"), "chosen": "yes", "rejected": "no"} for n in range(60)]
    else:
        spec = plait.recipes.chat(own, **({"turns": "split"} if request.param == "turns" else {}))
        records = [{"messages": turns(f"q{n}", "yes", "sure?", "no")} for n in range(60)]
    for number in range(36):
        records[number]["images"] = [IMAGES[number % 12]]
    return plait.concat([plait.prepare(records[:20], spec), plait.prepare(records[20:], spec)]), records, spec


@pytest.mark.parametrize("by", [None, "images"])
def test_the_questions_on_an_image_stay_together(chats, by):
    data = plait.prepare(*chats[1:])
    assert not shared(data.select(np.arange(36)), by=by)
    assert shared(data.select(np.arange(36)), by=False)
    assert all(side & set(range(36, 60)) for side in sides(data, by=by))  # those with no image are drawn one by one
    assert all(len(side) % 3 == 0 for side in chats[0].select(np.arange(36)).split(0.3, by=by))


def test_a_loader_goes_by_a_chats_image(chats):
    data = chats[0]
    for batch in plait.Loader(data, batch_size=12, distinct=["images"], return_tensors="np"):
        images = [number % 12 for number in set(batch.info.records.tolist()) if number < 36]
        assert len(images) == len(set(images))
    assert len(plait.Loader(data.select(np.arange(36, 60)), batch_size=48, distinct=["images"])) <= 2

    some = data.select([number for number in range(36) if number % 12 < 3])
    loader = plait.Loader(some, max_tokens=10_000, count="distinct", together="images", return_tensors="np")
    [batch] = loader
    assert np.count_nonzero(np.diff(batch.info.records % 3)) == 2


def test_a_mix_with_texts_keeps_images_distinct(chats):
    texts = plait.prepare([{"text": "owl"}], plait.Spec({"text": plait.Text("{text}", tokenizer(BERT))}))
    mixed = plait.mix({"chats": chats[0].select([0, 12]), "texts": texts}, separate=True)
    loader = plait.Loader(mixed, batch_size=8, distinct=["images"], return_tensors="np")
    assert {len(batch.info.records) for batch in loader} == {1}


def test_the_captions_of_an_image_stay_together():
    spec = plait.Spec({"image": plait.Image("image", clip()), "text": plait.Text("{caption}", tokenizer(BERT))})
    data = plait.prepare([{"image": IMAGES[n % 12], "caption": f"c {n}"} for n in range(36)], spec)
    assert not shared(data)
    assert shared(data, by="text")


def test_records_that_are_linked_through_two_images_stay_together():
    spec = plait.Spec({side: plait.Image(side, clip()) for side in ("left", "right")})
    chain = [(0, 0), (2, 2), (1, 0), (2, 1), (1, 1)]
    pairs = [(left + 3 * part, right + 3 * part) for left, right in chain for part in range(4)]
    data = plait.prepare([{"left": IMAGES[left], "right": IMAGES[right]} for left, right in pairs], spec)
    for seed in range(5):
        assert not set.intersection(*({number % 4 for number in side} for side in sides(data, seed=seed)))
    with pytest.raises(plait.Error, match=r"same tokens or image as another.*by=False"):
        data.select(np.arange(0, 20, 4)).split(0.3)
