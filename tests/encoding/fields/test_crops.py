import copy
import random
from collections import Counter

import numpy as np
import pytest
from own_fields import Reversed
from support import BERT, GPT2, SMOL, plain, sentence, tokenizer, unpadded, write_jsonl

import plait
from plait import Group, Masking, Slot, Spec, Take, Text, Value

LETTERS = "a b c d e f g h i j"
FRACTION = (0.1, 0.5)


def cropped(template="{text}", name=BERT, fraction=None, **options):
    slots = {"text": Slot(cut="random", fraction=fraction), **options.pop("slots", {})}
    return Text(template, name, slots=slots, **options)


def records(count=30):
    rng = random.Random(0)
    return [{"id": id, "title": sentence(rng, 1, 9), "text": sentence(rng, 1, 60)} for id in range(count)]


def collated(spec, given, epoch=0, **options):
    spec = spec if isinstance(spec, Spec) else Spec({"x": spec})
    return spec.collate(given, epoch=epoch, return_tensors="np", **options)


def words(stream, name=BERT):
    return [" ".join(tokenizer(name).convert_ids_to_tokens(row)) for row in unpadded(stream)]


def test_every_run_that_fits_is_as_likely_and_the_template_stays():
    spec, given = Spec({"x": cropped("see: {text}!", max_length=9)}), [{"text": LETTERS}, {"text": "a b"}]
    drawn = Counter(row for epoch in range(420) for row in words(collated(spec, given, epoch)))
    assert drawn.pop("[CLS] see : a b ! [SEP]") == 420
    assert set(drawn) == {f"[CLS] see : {LETTERS[2 * first :][:7]} ! [SEP]" for first in range(7)}
    assert 35 < min(drawn.values()) <= max(drawn.values()) < 85


@pytest.mark.parametrize(
    ("fraction", "limit", "lengths"), [((0.2, 0.5), 99, {2, 3, 4, 5}), ((0, 1), 5, {1, 2, 3}), (0.7, 99, {7})]
)
def test_a_fraction_draws_the_length_too(fraction, limit, lengths):
    spec = Spec({"x": cropped(fraction=fraction, max_length=limit)})
    rows = [words(collated(spec, [{"text": LETTERS}], epoch))[0][6:-6] for epoch in range(60)]
    assert {len(row.split()) for row in rows} == lengths
    assert all(row in LETTERS for row in rows)


def test_a_very_long_text_is_cropped_anywhere():
    spec, given = Spec({"x": cropped(max_length=4, offsets=True)}), [{"text": "owls hunt " * 2000}]
    plain_spec = Spec({"x": cropped(max_length=4)})
    assert max(collated(spec, given, epoch)["word_ids"].max() for epoch in range(9)) > 2000
    given = [{"text": "owls " * 500 + "bats " * 3000 + "owls " * 500}]
    assert "[CLS] bats bats [SEP]" in [words(collated(plain_spec, given, epoch))[0] for epoch in range(5)]


def test_streams_seeds_and_epochs_draw_independently():
    spec = Spec({name: cropped(max_length=3, offsets=True) for name in "ab"})
    given = [{"text": f"{number} {LETTERS}"} for number in range(300)]
    first, later, other = (collated(spec, given, epoch, seed=seed) for epoch, seed in [(0, 0), (1, 0), (0, 1)])
    for stream in (first["b"], later["a"], other["a"]):
        assert 0.03 < (stream["word_ids"][:, 1] == first["a"]["word_ids"][:, 1]).mean() < 0.16


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("template", "pair"), [("{title}", "{text}"), ("{text}", "{title}"), ("{title}: {text}.", None)]
)
def test_a_row_is_the_uncut_row_without_some_tokens_and_as_long_as_with_any_cut(template, pair, side):
    given, options = records(), {"pair": pair, "offsets": "text", "masking": Masking(0.3), "padding_side": side}
    batch = collated(cropped(template, max_length=12, **options), given)
    at_end, whole = (collated(Text(template, BERT, max_length=limit, **options), given) for limit in (12, 200))
    for key in ("attention_mask", "token_type_ids"):
        assert batch[key].tolist() == at_end[key].tolist()
    is_text = batch["word_ids"] >= 0
    for key in ("input_ids", "labels"):
        assert batch[key][~is_text].tolist() == at_end[key][~is_text].tolist()
    for row, own in enumerate(is_text):
        texts = whole["word_ids"][row] >= 0
        first = whole["offsets"][row, texts].tolist().index(batch["offsets"][row, own][0].tolist())
        for key in ("input_ids", "labels", "offsets"):
            assert batch[key][row, own].tolist() == whole[key][row, texts][first : first + own.sum()].tolist()


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_an_answer_keeps_its_labels_and_an_update_counts_them(layout, shift):
    options = {"fraction": FRACTION, "layout": layout, "shift": shift}
    spec = Spec({"x": cropped("{text} Title: {title}", GPT2, slots={"title": Slot(supervise=True)}, **options)})
    labels = collated(spec, records())["shift_labels" if shift else "labels"]
    assert tokenizer(GPT2).decode(labels[labels != -100]) == "".join(f" {each['title']}" for each in records())

    spec = Spec({"x": cropped("{text}", GPT2, supervise=True, **options)})
    batches = plait.micro_batches(records(), spec, max_tokens=64, epoch=2, return_tensors="np")
    labels = [batch["shift_labels"] if shift else batch["labels"][:, 1:] for batch in batches]
    assert batches[0].info.targets == sum((each != -100).sum() for each in labels) > 0
    assert not shift or all(unpadded(collated(cropped("{text}", GPT2, 0.1, supervise=True, shift=True), records())))


PAIRS = Spec({"a": cropped(fraction=FRACTION), "b": cropped(max_length=16), "id": Value("id", "int64")})


def rows_of(batches):
    return [
        row
        for batch in batches
        for row in zip(batch["id"].tolist(), *map(unpadded, (batch["a"], batch["b"])), strict=True)
    ]


@pytest.mark.parametrize(
    "way", ["store", "saved", "joined", "workers", "with_spec", "streaming file", "streaming store"]
)
def test_every_way_to_a_batch_gives_the_crops_of_collate_within_the_budget_and_resumes(tmp_path, way):
    given = records()
    path = write_jsonl(tmp_path / "train.jsonl", given)
    data = plait.prepare(path, PAIRS, out=tmp_path / "store")
    data.select(range(29, -1, -1)).save(tmp_path / "saved")
    data = {
        "saved": lambda: plait.load(tmp_path / "saved"),
        "joined": lambda: plait.concat([plait.prepare(given[:9], PAIRS), data.select(range(9, 30))]),
        "with_spec": lambda: plait.prepare(path, Spec({**PAIRS.fields, "a": cropped()})).with_spec(PAIRS),
        "streaming file": lambda: plait.prepare(path, PAIRS, streaming=True, slice_bytes=2000),
        "streaming store": lambda: plait.load(tmp_path / "store", streaming=True),
    }.get(way, lambda: data)()
    options = {"max_tokens": 100, "seed": 3, "return_tensors": "np", "num_workers": int(way == "workers")}
    loader, resumed = plait.Loader(data, **options), plait.Loader(data, **options)
    for epoch in range(2):
        batches = []
        for batch in loader:
            assert batch["a"]["input_ids"].size + batch["b"]["input_ids"].size <= 100
            batches.append(batch)
            if len(batches) == 2:
                state = loader.state_dict()
        assert sorted(rows_of(batches)) == rows_of([collated(PAIRS, given, epoch, seed=3)])
    resumed.load_state_dict(state)
    assert rows_of(resumed) == rows_of(batches[2:])


def test_ranks_draw_alike():
    data = plait.prepare(records(), PAIRS)
    loaders = [plait.Loader(data, batch_size=5, rank=rank, world_size=2, return_tensors="np") for rank in range(2)]
    assert sorted(rows_of(loaders[0]) + rows_of(loaders[1])) == rows_of([collated(PAIRS, records())])


@pytest.mark.parametrize("streaming", [False, True])
def test_each_lap_in_a_mix_has_crops_of_its_own(tmp_path, streaming):
    given = records(9)
    data = {
        name: plait.prepare(write_jsonl(tmp_path / f"{name}.jsonl", own), PAIRS, streaming=streaming)
        for name, own in {"few": given[:2], "many": given[2:]}.items()
    }
    mixed = plait.mix(data, weights={"few": 1, "many": 1}, size=12)
    rows = [row for row in rows_of(plait.Loader(mixed, max_tokens=100, return_tensors="np")) if row[0] == 0]
    laps = [rows_of([collated(PAIRS, given[:1], lap)])[0] for lap in range(40 if streaming else len(rows))]
    assert all(row in laps for row in rows)  # streaming mingles the laps of so small a dataset
    assert len(set(map(str, rows))) == len(rows) > 1


@pytest.mark.parametrize("options", [{"count": "distinct"}, {}])
def test_a_budget_is_filled_by_the_crops_and_not_by_the_whole_texts(options):
    spec = Spec({"x": cropped("{text}", GPT2, fraction=(0.05, 0.1), layout="packed")})
    data = plait.prepare([{"text": f"{'owls hunt ' * 100}{number}"} for number in range(60)], spec)
    sizes = [batch["input_ids"].size for batch in plait.Loader(data, max_tokens=64, return_tensors="np", **options)]
    assert max(sizes) <= 64
    assert np.mean(sizes) > 50
    with pytest.raises(plait.Error, match="max_tokens"):
        plait.Loader(data, max_tokens=19, **options)


@pytest.mark.parametrize("table", ["none", "rows", "prepared"])
def test_members_are_cropped_and_inference_draws_nothing(table):
    corpus = records(12)

    def group(text):
        return Spec({"g": Group(Take("docs", 3, table=None if table == "none" else "docs"), {"x": text})})

    def batch_of(spec, epoch):
        docs = corpus if table == "none" else list(range(12))
        tables = {"docs": plait.prepare(corpus, spec.only("g.x")) if table == "prepared" else corpus}
        given = [{"docs": docs[start : start + 3]} for start in range(0, 12, 3)]
        data = plait.prepare(given, spec, tables=None if table == "none" else tables)
        loader = plait.Loader(data, batch_size=4, shuffle=False, return_tensors="np")
        loader.set_epoch(epoch)
        return next(iter(loader))["g"]["x"]

    spec = group(cropped(fraction=FRACTION, max_length=16))
    inline = Spec({"g": Group(Take("docs"), spec.fields["g"].fields)})
    assert plain(batch_of(spec, 1)) == plain(collated(inline, [{"docs": corpus}], 1)["g"]["x"])
    assert plain(batch_of(spec, 0)) != plain(batch_of(spec, 1))
    assert plain(batch_of(spec.for_inference(), 1)) == plain(collated(Text("{text}", BERT, max_length=16), corpus))


def test_collate_needs_an_epoch_but_not_in_inference_which_cuts_where_the_tokenizer_does(tmp_path):
    left = copy.deepcopy(tokenizer(BERT))
    left.truncation_side = "left"
    spec = Spec({"x": cropped(name=left, fraction=FRACTION, max_length=4)})
    with pytest.raises(plait.SpecError, match="Pass epoch="):
        spec.collate([{"text": LETTERS}])
    assert words(collated(spec.for_inference(), [{"text": LETTERS}], None)) == ["[CLS] i j [SEP]"]
    spec.save_pretrained(tmp_path)
    assert Spec.from_pretrained(tmp_path) == spec


def test_inspect_shows_the_first_epochs_crop_and_what_it_leaves_out():
    spec = Spec({"x": cropped("{title}: {text}: {last}", fraction=0.3, max_length=16)})
    given = [{"title": "k l m n o p", "text": LETTERS, "last": "q r s t u v"}]
    data = plait.prepare(given, spec)
    report = plait.inspect(data, records=[0]).to_dict()
    runs = report["records"][0]["lines"][0]["runs"]
    shown = [token.strip() for run in runs if run["kind"] != "cut" for token in run["tokens"]]
    assert shown == words(collated(spec, given))[0].split()
    everything = "".join(token.strip() for run in runs for token in run["tokens"])
    assert everything == "[CLS]klmnop:abcdefghij:qrstuv[SEP]"
    [stream] = report["streams"]
    assert (stream["tokens"], stream["cut_tokens"], data.summary.cut) == (len(shown), 26 - len(shown), 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (lambda: {"x": cropped("{text} {text}")}, "once in its template"),
        (lambda: {"x": cropped("{text} {b}", slots={"b": Slot(cut="random")})}, "one slot"),
        (lambda: {"x": cropped("{text} {b}", slots={"b": Slot(cut="window")})}, "none with windows"),
        (lambda: {"x": cropped("{text} {b}", slots={"b": Slot(choices=["no", "yes"])})}, "choices"),
        (lambda: {"x": cropped(), "y": Text("{@x}", BERT)}, "follows the tokens"),
        (lambda: {"x": cropped(), "y": plait.Positions("spans", "x")}, "follows the tokens"),
        (lambda: {"g": Group(Take("docs"), {"x": cropped(share_cut=True)})}, "cannot share"),
        (lambda: {"g": Group([Take("text"), Take("text")], {"x": cropped()})}, "equal crops"),
        (lambda: {"x": plait.Chat("m", SMOL, slots={"user": Slot(cut="random")})}, "no random crops"),
        (lambda: {"x": Reversed(cropped())}, "Crop in lay_out"),
        (lambda: Slot(fraction=0.5), "needs cut='random'"),
        *((lambda bad=bad: cropped(fraction=bad), "is a share") for bad in (0, 2, (0.5, 0.1), (0.1,), "half")),
    ],
)
def test_what_cannot_work_is_refused(fields, words):
    with pytest.raises(plait.SpecError, match=words):
        Spec(fields())
