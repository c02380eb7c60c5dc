import copy
import random

import numpy as np
import pytest
from support import BERT, GPT2, ROBERTA, XLMR, plain, sentence, tokenizer, unpadded

import plait
from plait import Group, Masking, Slot, Spec, Take, Text


def texts(count, most=40):
    rng = random.Random(0)
    return [{"text": sentence(rng, 5, most)} for _ in range(count)]


def masked(records, name=BERT, template="{text}", rate=0.15, *, epoch=0, seed=0, whole_word=False, **options):
    spec = Spec({"x": Text(template, name, masking=Masking(rate, whole_word=whole_word), **options)})
    return spec.collate(records, epoch=epoch, seed=seed, return_tensors="np")


def restored(batch):
    return np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_the_shares_are_those_asked_for_and_the_labels_are_the_text(name):
    records, tok = texts(1500), tokenizer(name)
    batch = masked(records, name)
    assert restored(batch).tolist() == tok([record["text"] for record in records], padding=True).input_ids
    chosen = batch["labels"] != -100
    assert chosen.sum() / (batch["attention_mask"].sum() - 2 * len(records)) == pytest.approx(0.15, abs=0.007)
    ids, labels = batch["input_ids"][chosen], batch["labels"][chosen]
    assert (ids == tok.mask_token_id).mean() == pytest.approx(0.8, abs=0.02)
    assert (ids == labels).mean() == pytest.approx(0.1, abs=0.015)
    others = ids[(ids != labels) & (ids != tok.mask_token_id)]
    assert len(set(others.tolist())) > 0.9 * len(others)
    assert not np.isin(others, tok.all_special_ids).any()


def test_only_the_columns_own_tokens_are_chosen():
    batch = masked(
        [{"a": "owls \N{SNOWMAN} hunt", "b": "at [MASK] night"}], template="query: {a} [SEP] passage: {b}", rate=1
    )
    chosen = tokenizer(BERT).convert_ids_to_tokens(batch["labels"][batch["labels"] != -100])
    assert chosen == ["owls", "hunt", "at", "[", "mask", "]", "night"]


def with_mask(name):
    tok = copy.deepcopy(tokenizer(name))
    tok.add_special_tokens({"mask_token": "<mask>"})
    return tok


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR, GPT2])
def test_whole_words_are_chosen_with_all_their_tokens(name):
    tok = tokenizer(name) if tokenizer(name).mask_token else with_mask(name)
    records = [{"text": f"{record['text']} \N{OWL} antidisestablishmentarianism, naïvely"} for record in texts(200)]
    batch, drawn = masked(records, tok, rate=0.3, whole_word=True), []
    for record, labels in zip(records, unpadded(batch, "labels"), strict=True):
        encoding, words = tok(record["text"]), {}
        for word, id, label in zip(encoding.word_ids(), encoding.input_ids, labels, strict=True):
            if id not in tok.all_special_ids:
                words.setdefault(word, set()).add(label != -100)
        assert all(len(own) == 1 for own in words.values())
        drawn += [own == {True} for own in words.values()]
    assert np.mean(drawn) == pytest.approx(0.3, abs=0.025)


@pytest.mark.parametrize("whole_word", [False, True])
def test_masks_are_nested_whatever_the_template_and_the_cut(whole_word):
    records = texts(50)
    whole = unpadded(masked(records, rate=0.5, whole_word=whole_word), "labels")
    slots = {"text": Slot(cut="start")}
    ends = masked(records, template="note {text}", rate=0.3, whole_word=whole_word, max_length=12, slots=slots)
    pairs = [
        pair
        for few, many in zip(unpadded(ends, "labels"), whole, strict=True)
        for pair in zip(few[:1:-1], many[::-1], strict=False)
    ]
    assert all(few == many for few, many in pairs if few != -100)
    assert 0 < sum(few != -100 for few, _ in pairs) < sum(many != -100 for _, many in pairs)


def test_a_mask_follows_the_seed_and_the_epoch_and_nothing_else():
    records = texts(12)
    spec = plait.recipes.masked_lm(BERT)
    data, first = plait.prepare(records, spec, part_records=5), unpadded(masked(records, epoch=2, seed=1))
    for options in ({"batch_size": 5}, {"max_tokens": 120, "num_workers": 1}):
        loader = plait.Loader(data, **options, seed=1, return_tensors="np")
        loader.set_epoch(2)
        assert plait.collect(loader, unpadded) == [[row] for row in first]
    packed = masked(records, epoch=2, seed=1, layout="packed")
    assert packed["input_ids"][0].tolist() == [id for row in first for id in row]
    assert unpadded(masked(records, epoch=3, seed=1)) != first != unpadded(masked(records, epoch=2))
    higher = data.with_spec(plait.recipes.masked_lm(BERT, rate=0.4))
    assert plain(higher[0]) == plain(masked(records[:1], rate=0.4))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_each_repeat_in_a_mix_has_a_mask_of_its_own(layout):
    records = texts(2)
    data = {
        name: plait.prepare([record], plait.recipes.masked_lm(BERT, layout=layout))
        for name, record in zip("ab", records, strict=True)
    }
    [batch] = plait.Loader(plait.mix(data, weights={"a": 3, "b": 1}, size=4), batch_size=4, return_tensors="np")
    rows = (
        unpadded(batch)
        if layout == "padded"
        else [row.tolist() for row in np.split(batch["input_ids"][0], batch["cu_seq_lens_q"][1:-1])]
    )
    expected = [
        unpadded(masked([records[number]], epoch=epoch))[0] for number, epoch in [(0, 0), (0, 1), (0, 2), (1, 0)]
    ]
    assert sorted(rows) == sorted(expected)


def test_a_token_in_an_overlap_is_chosen_in_one_window():
    [record] = texts(1, 200)
    batch = plait.recipes.masked_lm(BERT, rate=0.5, max_length=16, overlap=5).collate(
        [record], epoch=0, return_tensors="np"
    )
    whole = masked([record], rate=0.5)["labels"]
    assert len(batch["labels"]) > 3
    assert batch["labels"][batch["labels"] != -100].tolist() == whole[whole != -100].tolist()


def test_members_from_a_table_are_masked_as_their_own_texts_are():
    corpus = [{"id": number, **record} for number, record in enumerate(texts(3))]
    spec = Spec(
        {"g": Group(Take("m", table="corpus"), {"x": Text("{text}", BERT, masking=Masking(0.5), offsets=True)})}
    )
    expected = plain(masked(corpus[::-1], rate=0.5, offsets=True))
    for table in (corpus, plait.prepare(corpus, spec.only("g.x"))):
        assert plain(plait.prepare([{"m": [2, 1, 0]}], spec, tables={"corpus": table})[0]["g"]["x"]) == expected


def test_inference_and_fillers_have_no_targets(tmp_path):
    spec, records = plait.recipes.masked_lm(BERT, rate=1), texts(1)
    spec.save_pretrained(tmp_path)
    assert Spec.from_pretrained(tmp_path) == spec
    batch = spec.for_inference().collate(records, return_tensors="np")
    assert "labels" not in batch
    assert unpadded(batch) == [tokenizer(BERT)(records[0]["text"]).input_ids]
    [filler] = plait.Loader(plait.prepare(records, spec), batch_size=1, rank=1, world_size=2, return_tensors="np")
    assert (filler["labels"] == -100).all()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Masking(15), "between 0 and 1"),
        (lambda: Masking(0), "nothing to learn"),
        (lambda: Masking(0.1, masked=1), "more than 1"),
        (lambda: Text("{text}", BERT, masking=0.15), "must be a Masking"),
        (lambda: Text("{text}", BERT, masking=Masking(0.1), supervise=True), "Leave one out"),
        (lambda: plait.recipes.masked_lm(GPT2), "mask token"),
        (lambda: plait.recipes.masked_lm(BERT).collate(texts(1)), "Pass epoch="),
    ],
)
def test_masking_that_cannot_work_is_refused(declare, message):
    with pytest.raises(plait.SpecError, match=message):
        declare()


@pytest.mark.parametrize("text", ["猫头鹰在夜间捕食，河水结冰。", "นกฮูกล่าเหยื่อตอนกลางคืน"])
@pytest.mark.parametrize("name", [ROBERTA, XLMR])
def test_a_text_without_spaces_is_not_one_word(name, text):
    batch = masked(
        [{"text": f"{number} {text * 9}"} for number in range(20)], tokenizer(name), rate=0.3, whole_word=True
    )
    shares = (batch["labels"] != -100).sum(1) / batch["attention_mask"].sum(1)
    assert 0.05 < shares.min() <= shares.max() < 0.6


def test_streams_with_seeds_of_their_own_have_independent_masks():
    def spec(seed):
        fields = {"a": Masking(0.3), "b": Masking(0.3, seed=seed)}
        return Spec({name: Text("{text}", BERT, masking=masking) for name, masking in fields.items()})

    def chosen(batch):
        return [batch[name]["labels"][batch[name]["attention_mask"] == 1] != -100 for name in "ab"]

    records, options = texts(400), {"seed": 1, "return_tensors": "np"}
    assert spec(0) != spec(1)
    default, same = chosen(spec(0).collate(records, epoch=0, **options))
    first, second = chosen(spec(1).collate(records, epoch=0, **options))
    assert default.tolist() == same.tolist() == first.tolist()
    assert second[first].mean() == pytest.approx(0.3, abs=0.03)

    data = plait.prepare(records, spec(0)).with_spec(spec(1))
    [batch] = plait.Loader(data, batch_size=400, shuffle=False, **options)
    assert chosen(batch)[1].tolist() == second.tolist()
    with pytest.raises(plait.SpecError, match="seed must be a whole number"):
        Masking(0.3, seed=0.5)
