"""`Image` gives the processor's own outputs, wherever a field can stand."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import transformers
from pictures import assert_pixels, clip, expected, image_spec, opened, pixels
from support import BERT, tokenizer, write_jsonl
from vision import SMOLVLM, jpeg, png, processor

import plait

pytestmark = pytest.mark.newest

FILES = [png(40 + 9 * seed, 90 - 7 * seed, seed) for seed in range(5)] + [jpeg(80, 30, 5, orientation=8)]


@pytest.fixture
def path(tmp_path):
    for number, file in enumerate(FILES):
        (tmp_path / f"{number}.img").write_bytes(file)
    return write_jsonl(tmp_path / "rows.jsonl", [{"image": f"{number}.img"} for number in range(len(FILES))])


@pytest.mark.parametrize("family", ["llava", "gemma3", "llava_next", "qwen2_5_vl", "mistral3", "smolvlm"])
def test_the_outputs_are_the_processors(family, path):
    own = processor(family)
    if family not in ("llava", "gemma3"):
        with pytest.raises(plait.SpecError, match=r"unlike shapes.*Pass tokens="):
            plait.Image("image", own)
    data = plait.load(plait.prepare(path, plait.Spec({"image": plait.Image("image", own, tokens=9)})).path)
    [batch] = plait.Loader(data, max_tokens=9 * len(FILES), shuffle=False, return_tensors="np")
    images = [[opened(file)] if family == "smolvlm" else opened(file) for file in FILES]
    wanted = own.image_processor(images, return_tensors="np")
    assert batch.main.keys() == wanted.keys()
    for key in wanted:
        np.testing.assert_array_equal(batch[key], wanted[key], strict=True)


def test_a_processor_that_cannot_make_a_batch_is_refused():
    with pytest.raises(plait.SpecError, match="cannot make one batch"):
        plait.Image("image", transformers.CLIPImageProcessorPil(do_resize=False, do_center_crop=False), tokens=5)
    with pytest.raises(plait.SpecError, match="must be an image processor"):
        plait.Image("image", tokenizer(BERT))


def test_a_saved_spec_holds_settings_and_no_name(tmp_path):
    small = transformers.AutoImageProcessor.from_pretrained(
        SMOLVLM, size={"longest_edge": 32}, max_image_size={"longest_edge": 32}
    )
    small.save_pretrained(tmp_path / "processor")
    spec = plait.Spec({"image": plait.Image("image", tmp_path / "processor", tokens=4)})
    spec.save_pretrained(tmp_path / "spec")
    text = (tmp_path / "spec" / "spec.json").read_text()
    assert str(tmp_path) not in text
    assert list(json.loads(text)["fields"]["mapping"]["image"]) == ["Image"]
    batch = plait.Spec.from_pretrained(tmp_path / "spec").collate([{"image": FILES[0]}], return_tensors="np")
    np.testing.assert_array_equal(batch["pixel_values"], small([opened(FILES[0])], return_tensors="np")["pixel_values"])


def test_an_image_counts_a_token_for_each_patch(path):
    assert plait.Image("image", transformers.CLIPImageProcessorPil()).tokens == 14 * 14
    loader = plait.Loader(plait.prepare(path, image_spec()), max_tokens=2 * 4, return_tensors="np")
    assert [len(batch["pixel_values"]) for batch in loader] == [2, 2, 2]


@pytest.mark.parametrize("by_path", [False, True])
def test_views_and_saved_and_joined_stores(path, tmp_path, by_path):
    data = plait.prepare(path if by_path else [{"image": file} for file in FILES], image_spec())
    other = plait.prepare([{"image": FILES[1]}, {"image": FILES[1]}], image_spec())
    view = plait.concat([data, other]).select([7, 5, 0])
    assert_pixels(view, FILES[1], FILES[5], FILES[0])
    view.save(tmp_path / "saved")
    assert_pixels(plait.load(tmp_path / "saved"), FILES[1], FILES[5], FILES[0])
    assert_pixels(plait.load(tmp_path / "saved", streaming=True), FILES[1], FILES[5], FILES[0])
    assert not any(FILES[2] in file.read_bytes() for file in (tmp_path / "saved").rglob("*.npy"))


def test_large_images_are_saved_from_joined_stores(tmp_path):
    files = [file + bytes(100_000) for file in FILES[:4]]
    joined = plait.concat(
        [plait.prepare([{"image": each} for each in some], image_spec()) for some in (files[:2], files[2:])]
    )
    joined.select([3, 0, 2]).save(tmp_path / "saved")
    assert_pixels(plait.load(tmp_path / "saved"), files[3], files[0], files[2])


def test_an_image_that_recurs_is_stored_once():
    data = plait.prepare([{"image": FILES[number % 2]} for number in range(6)], image_spec())
    assert sum(file.read_bytes().count(FILES[0]) for file in data.path.rglob("*.npy")) == 1
    assert_pixels(data, *FILES[:2] * 3)


def test_equal_files_have_equal_keys_in_any_form_and_others_do_not(path):
    spec = plait.Spec({"photos": plait.Group(plait.Take({"image": "images"}), {"image": plait.Image("image", clip())})})
    records = [{"images": [FILES[0], png(40, 90, seed=9)]}, {"images": [str(path.with_name("0.img")), FILES[1]]}]
    for batch in (
        spec.collate(records, return_tensors="np"),
        *plait.Loader(plait.prepare(records, spec), batch_size=2, shuffle=False, return_tensors="np"),
    ):
        keys = batch["photos"]["key"].tolist()
        assert [keys.index(key) for key in keys] == [0, 1, 0, 3]
        np.testing.assert_array_equal(batch["photos"]["image"]["pixel_values"][2:], expected(*FILES[:2]))


def test_split_and_distinct_keep_copies_of_an_image_apart_from_the_rest():
    spec = plait.Spec({"image": plait.Image("image", clip()), "label": plait.Value("label", "int64")})
    data = plait.prepare([{"image": FILES[number % 6], "label": number} for number in range(18)], spec)
    sides = [
        {label % 6 for batch in plait.Loader(side, batch_size=18, return_tensors="np") for label in batch["label"]}
        for side in data.split(0.5)
    ]
    assert all(sides)
    assert not sides[0] & sides[1]
    for batch in plait.Loader(data, batch_size=4, distinct=True, return_tensors="np"):
        assert len(set(batch["label"] % 6)) == len(batch["label"])


def test_clip_takes_the_batch(path):
    torch = pytest.importorskip("torch")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32, "patch_size": 16})
    spec = plait.Spec({"text": plait.Text("{image}", tokenizer(BERT)), "image": plait.Image("image", clip())})
    [batch] = plait.Loader(plait.prepare(path, spec), batch_size=6, num_workers=1)
    loss = transformers.CLIPModel(config)(batch["text"]["input_ids"], **batch["image"], return_loss=True).loss
    assert torch.isfinite(loss)


def test_a_changed_file_is_named_when_its_batch_is_built(path):
    data, other = plait.prepare(path, image_spec()), plait.prepare([{"image": FILES[0]}], image_spec())
    path.with_name("4.img").write_bytes(FILES[4][:-1] + b"!")
    with pytest.raises(plait.RecordError, match=r"^record 4, field 'image': .*4.img has changed.*prepare again"):
        pixels(data)
    with pytest.raises(plait.RecordError, match=r"^the dataset 'photos', record 4, field 'image'"):
        list(plait.Loader(plait.mix({"other": other, "photos": data}), batch_size=7, return_tensors="np"))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("streaming", "where"), [(False, "record 4"), (True, "rows.jsonl, line 5")])
def test_an_image_that_cannot_be_decoded_is_named_when_its_batch_is_built(path, streaming, where, workers):
    path.with_name("4.img").write_bytes(FILES[4][:-60])
    data = plait.prepare(path, image_spec(), streaming=streaming)
    with pytest.raises(plait.RecordError, match=f"{where}, field 'image': .*4.img cannot be decoded"):
        pixels(data, num_workers=workers)


@dataclass(frozen=True)
class Corners(plait.Field):
    """A user's own field, with an image that a record may lack."""

    varies = False

    def reads(self):
        return ["image"]

    def may_lack(self):
        return ["image"]

    def reads_images(self):
        return ["image"]

    def lay_out(self, stored, keys):
        if any(image and image.width == 13 for image in stored["image"]):
            raise ValueError("it is unlucky")
        return np.array([image.load().getpixel((0, 0)) if image else (0, 0, 0) for image in stored["image"]])


def test_a_users_own_field_reads_images():
    spec, records = (
        plait.Spec({"corners": Corners()}),
        [{"image": None}, {"image": FILES[0]}, {"image": FILES[1][:-60]}],
    )
    data = plait.prepare(records, spec)
    [batch] = plait.Loader(data.select([0, 1]), batch_size=2, shuffle=False, return_tensors="np")
    assert batch["corners"].tolist() == [[0, 0, 0], list(opened(FILES[0]).getpixel((0, 0)))]
    with pytest.raises(plait.RecordError, match="record 2, field 'image': the image cannot be decoded"):
        list(plait.Loader(data, batch_size=3, return_tensors="np"))
    with pytest.raises(plait.RecordError, match=r"record 1, field 'image': Corners.lay_out\(\) refused it: it is unl"):
        spec.collate([{"image": FILES[0]}, {"image": png(13, 5)}], return_tensors="np")


@pytest.mark.parametrize("member", [FILES[1], {"bytes": FILES[1], "path": None}, {"image": None}])
def test_a_member_never_gets_the_querys_image_for_its_own(member):
    image = plait.Image("image", clip())
    spec = plait.Spec({"query": image, "found": plait.Group(plait.Take("found"), {"image": image})})
    with pytest.raises(plait.Error, match=r"only repeat its record's 'image'|it is empty"):
        spec.collate([{"image": FILES[0], "found": [member]}], return_tensors="np")


def test_an_edited_image_that_a_constant_names_makes_a_new_store(tmp_path):
    take = plait.Take("members", constants={"image": "logo.png"})
    spec = plait.Spec({"group": plait.Group(take, {"image": plait.Image("image", clip())})})
    path = write_jsonl(tmp_path / "rows.jsonl", [{"members": ["a"]}])
    for file in FILES[:2]:
        (tmp_path / "logo.png").write_bytes(file)
        [batch] = plait.Loader(plait.prepare(path, spec), batch_size=1, return_tensors="np")
        np.testing.assert_array_equal(batch["group"]["image"]["pixel_values"], expected(file))
