"""Every form in which a record holds an image gives the same pixels, and a bad one is named."""

import base64
import io
import struct
import zlib
from dataclasses import dataclass

import numpy as np
import pytest
from pictures import Image, assert_pixels, expected, image_spec, opened
from support import write_jsonl
from vision import jpeg, picture, png

import plait

pytestmark = pytest.mark.newest

PHOTO = jpeg(60, 40, orientation=6)
TEXT = base64.b64encode(PHOTO).decode()
FORMS = {
    "bytes": PHOTO,
    "data URL": f"data:image/jpeg;base64,{TEXT}",
    "bare base64": TEXT,
    "base64 in lines": base64.encodebytes(PHOTO).decode(),
    "datasets": {"bytes": PHOTO, "path": "gone.jpg"},
    "datasets as JSON": {"bytes": TEXT, "path": None},
    "OpenAI": {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{TEXT}", "detail": "low"}},
    "a list of one": [PHOTO],
    "PIL": Image.open(io.BytesIO(PHOTO)),
}


@dataclass(frozen=True)
class Sizes(plait.Field):
    """The size from the header, beside the size once decoded."""

    varies = False

    def reads(self):
        return ["image"]

    def reads_images(self):
        return ["image"]

    def lay_out(self, stored, keys):
        return np.array([[(each.width, each.height), each.load().size] for each in stored["image"]])


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_pixels_of_the_upright_image(form):
    records = [{"image": FORMS[form]}]
    np.testing.assert_array_equal(image_spec().collate(records, return_tensors="np")["pixel_values"], expected(PHOTO))
    assert_pixels(plait.prepare(records, image_spec()), PHOTO)


def test_records_in_memory_name_any_path(tmp_path, monkeypatch):
    (path := tmp_path / "a b.jpg").write_bytes(PHOTO)
    monkeypatch.chdir(tmp_path)
    data = plait.prepare([{"image": each} for each in (path, str(path), path.as_uri(), "a b.jpg")], image_spec())
    monkeypatch.chdir("/")
    assert_pixels(data, *[PHOTO] * 4)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "I;16", "F"])
def test_a_pil_image_of_any_mode_loses_nothing(mode):
    image = picture(40, 30).convert("L").convert(mode) if mode == "I;16" else picture(40, 30).convert(mode)
    assert_pixels(plait.prepare([{"image": image}], image_spec()), image)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_the_header_gives_the_size_of_the_decoded_image(kind):
    files = [saved(picture(30, 20), kind, exif=exif(orientation)) for orientation in range(1, 9)]
    sizes = plait.Spec({"sizes": Sizes()}).collate([{"image": file} for file in files], return_tensors="np")["sizes"]
    assert sizes.tolist() == [[list(opened(file).size)] * 2 for file in files]


def test_a_png_may_have_its_rotation_behind_its_pixels():
    file = png(30, 20)[:-12] + chunk(b"eXIf", exif(6)[6:]) + chunk(b"IEND", b"")
    sizes = plait.Spec({"sizes": Sizes()}).collate([{"image": file}], return_tensors="np")["sizes"]
    assert sizes.tolist() == [[[20, 30], [20, 30]]]


def header_of(width, height):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone.png", "cannot be read .no such file"),
        ("a\0b", "cannot be read"),
        (".", "no regular file"),
        ("", "it is empty"),
        ("http://[/a.png", "is a URL"),
        (7, "must be a path, bytes"),
        ([PHOTO, PHOTO], "need a Group"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats JPEG, PNG"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (PHOTO[:20], "cannot be decoded"),
        ("data:image/png;base64,A", "not valid base64"),
        (header_of(10_000, 9_000), "over 89,478,485 pixels"),
        (header_of(100_000, 100_000), "over 89,478,485 pixels"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0", "video or audio"),
        (b"RIFF\0\0\0\0WAVEfmt ", "video or audio"),
        ("data:video/mp4;base64,AAAA", "video or audio"),
        ({"array": [0.0], "sampling_rate": 16_000}, "video or audio"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_image_makes_a_bad_record(value, message):
    records = [{"image": PHOTO}, {"image": value}]
    with pytest.raises(plait.RecordError, match=f"record 1, field 'image': .*{message}"):
        plait.prepare(records, image_spec())
    with pytest.warns(UserWarning, match="Skipped 1 of 2"):
        assert_pixels(plait.prepare(records, image_spec(), on_error="skip"), PHOTO)


def test_paths_in_a_csv_file(tmp_path):
    (tmp_path / "a.jpg").write_bytes(PHOTO)
    (tmp_path / "rows.csv").write_text("file,n\na.jpg,1\n")
    assert_pixels(plait.prepare(plait.Source(tmp_path / "rows.csv", rename={"image": "file"}), image_spec()), PHOTO)


def test_map_may_return_images(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"seed": 3}])
    source = plait.Source(path, map=lambda record: {"image": picture(20, 20, record["seed"])})
    assert_pixels(plait.prepare(source, image_spec()), picture(20, 20, 3))


@pytest.mark.parametrize("way", ["dataset", "iterable", "parquet", "streaming", "nested"])
def test_the_images_of_datasets_are_stored_as_their_files(tmp_path, way):
    datasets = pytest.importorskip("datasets")
    files = [PHOTO, png(20, 50)]
    values, feature = [{"bytes": file, "path": None} for file in files], datasets.Image()
    if way == "nested":
        values, feature = [[value] for value in values], [feature]
    source = dataset = datasets.Dataset.from_dict({"image": values}, datasets.Features({"image": feature}))
    if way == "iterable":
        source = dataset.to_iterable_dataset()
    elif way in ("parquet", "streaming"):
        dataset.to_parquet(source := tmp_path / "rows.parquet")
    data = plait.prepare(source, image_spec(), streaming=way == "streaming")
    assert_pixels(data, *files)
    if way != "streaming":
        assert any(PHOTO in file.read_bytes() for file in data.path.rglob("*.npy"))
    first = next(iter(source if way == "iterable" else dataset))["image"]
    assert isinstance(first[0] if way == "nested" else first, Image.Image)  # the user's dataset still decodes
