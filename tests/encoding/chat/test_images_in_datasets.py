"""Chats with images in stores, views, mixes and loaders, against `collate`."""

import pickle

import pytest
import vision
from support import plain, write_jsonl
from vision import png

import plait
from plait import recipes

pytestmark = pytest.mark.newest


def record(*images, answer="Blocks."):
    messages = [
        {"role": "user", "content": "<image>" * len(images) + "What?"},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages, "images": list(images)}


@pytest.fixture
def spec():
    return recipes.chat(vision.processor("qwen2_5_vl"))


@pytest.fixture
def records():
    return [record(*(png(30 + 9 * n, 40, n + k) for k in range(n % 3)), answer=f"Blocks {n}.") for n in range(12)]


@pytest.fixture
def file(tmp_path, records):
    """The records, with their images in files beside them."""
    named = []
    for number, each in enumerate(records):
        names = [f"{number}-{place}.png" for place in range(len(each["images"]))]
        for name, image in zip(names, each["images"], strict=True):
            (tmp_path / name).write_bytes(image)
        named.append(each | {"images": names})
    return write_jsonl(tmp_path / "chats.jsonl", named)


def assert_delivers(loader, spec, records):
    seen = []
    for batch in loader:
        numbers = batch.info.records.tolist()
        assert plain(batch) == plain(spec.collate([records[number] for number in numbers], return_tensors="np"))
        seen += numbers
    assert sorted(seen) == list(range(len(records)))


def loader(data, **options):
    return plait.Loader(data, max_tokens=160, return_tensors="np", **options)


@pytest.mark.parametrize("by_path", [True, False])
def test_a_store_and_its_views(spec, records, file, tmp_path, by_path):
    data = plait.prepare(file if by_path else records, spec, part_records=5)
    assert_delivers(loader(data), spec, records)
    assert all(batch["input_ids"].size <= 160 for batch in loader(data))
    view = data.select([7, 2, 3, 11])
    view.save(tmp_path / "saved")
    saved, chosen = plait.load(tmp_path / "saved"), [records[number] for number in (7, 2, 3, 11)]
    assert_delivers(loader(saved), spec, chosen)
    assert_delivers(loader(plait.concat([saved, data]), count="distinct"), spec, chosen + records)


def test_a_saved_spec(spec, records, tmp_path):
    spec.save_pretrained(tmp_path)
    wanted = plain(spec.collate(records, return_tensors="np"))
    for again in (plait.Spec.from_pretrained(tmp_path), pickle.loads(pickle.dumps(spec))):
        assert plain(again.collate(records, return_tensors="np")) == wanted
        assert again == spec


def test_other_settings_give_another_store(spec, records):
    other = recipes.chat(vision.processor("qwen3_vl"))
    plait.prepare(records, spec)
    assert_delivers(loader(plait.prepare(records, other)), other, records)


def test_workers_and_resuming(spec, file):
    data = plait.prepare(file, spec)
    wanted, first = list(map(plain, loader(data))), loader(data)
    next(iter(first))
    resumed = loader(data, num_workers=1)
    resumed.load_state_dict(first.state_dict())
    assert list(map(plain, resumed)) == wanted[1:]


def test_streaming(spec, records, file, tmp_path):
    plait.prepare(records, spec, out=tmp_path / "store")
    for data in (plait.prepare(file, spec, streaming=True), plait.load(tmp_path / "store", streaming=True)):
        rows = [plain(batch) for batch in plait.Loader(data, batch_size=1, return_tensors="np")]
        assert sorted(map(str, rows)) == sorted(str(plain(spec.collate([r], return_tensors="np"))) for r in records)


def test_a_mix(spec, records):
    parts = {"a": records[:6], "b": records[6:]}
    for batch in loader(plait.mix({name: plait.prepare(own, spec) for name, own in parts.items()})):
        own = [parts[name][number] for name, number in zip(batch.info.datasets, batch.info.records, strict=True)]
        assert plain(batch) == plain(spec.collate(own, return_tensors="np"))


def test_micro_batches(spec, records):
    assert_delivers(plait.micro_batches(records, spec, max_tokens=160, return_tensors="np"), spec, records)


def test_a_filler_keeps_its_image(spec):
    data = plait.prepare([record(png(40, 40))], spec)
    real, filler = (next(iter(loader(data, rank=rank, world_size=2))) for rank in range(2))
    assert filler.info.filler
    assert plain(filler["pixel_values"]) == plain(real["pixel_values"])


def test_a_changed_file_names_its_record(spec, file):
    data = plait.prepare(file, spec)
    file.with_name("4-0.png").write_bytes(png(10, 10))
    with pytest.raises(plait.RecordError, match=r"record 4.*4-0.png has changed"):
        list(loader(data))


def test_other_tokens_than_were_stored_name_the_record(spec, monkeypatch):
    data = plait.prepare([record(), record(png(50, 50))], spec)
    # As after an upgrade of transformers.
    monkeypatch.setattr(type(vision.processor("qwen2_5_vl")), "replace_image_token", lambda *_, **__: "<|image_pad|>")
    with pytest.raises(plait.RecordError, match=r"record 1.*other tokens than its row was stored with"):
        list(loader(data))


def test_equal_ids_with_other_images_are_other_records(spec):
    data = plait.prepare([record(png(40, 40, seed)) for seed in (*range(10), *range(10))], spec)
    first, second = data.split(0.5)
    seeds = [{origin % 10 for origin in side.origins} for side in (first, second)]
    assert all(seeds)
    assert not seeds[0] & seeds[1]


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_a_prefix_is_shared_only_through_the_same_image(family):
    spec = recipes.preference(vision.processor(family))

    def pair(seed):
        return {
            "prompt": record(png(60, 60))["messages"][:1],
            "chosen": "a",
            "rejected": "b",
            "image": png(60, 60, seed),
        }

    def count(seeds, budget):
        return len(
            plait.micro_batches(list(map(pair, seeds)), spec, max_tokens=budget, count="distinct", return_tensors="np")
        )

    length = spec.collate([pair(0)], return_tensors="np")["pair"]["text"]["input_ids"].shape[1]
    assert count([0, 0], length + 12) == 1
    assert count([0, 1], length + 12) == 2


def test_inspect_shows_a_pairs_image_once():
    pair = {"prompt": record(png(60, 40))["messages"][:1], "chosen": "a", "rejected": "b", "image": png(60, 40)}
    report = plait.inspect([pair], recipes.preference(vision.processor("qwen2_5_vl")))
    assert "image of 60 × 40" in report.to_text(color=False)
    assert report.to_dict()["findings"] == []
