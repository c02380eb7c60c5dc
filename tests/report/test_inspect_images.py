"""`inspect` shows images: as thumbnails on its page, and by size and source in the terminal."""

import base64
import json
import re

import numpy as np
import pytest
from pictures import clip, image_spec, opened
from support import write_jsonl
from vision import jpeg, png, processor

import plait

pytestmark = pytest.mark.newest


def thumbnails(report):
    return [
        opened(base64.b64decode(each)) for each in re.findall(r'src="data:image/jpeg;base64,(.*?)"', report.to_html())
    ]


def test_an_image_is_shown_upright_with_its_size_and_source(tmp_path):
    (file := tmp_path / '"><script>\x1b.jpg').write_bytes(jpeg(960, 480, orientation=6))
    report = plait.inspect(write_jsonl(tmp_path / "rows.jsonl", [{"image": file.name}]), image_spec())
    [thumbnail] = thumbnails(report)
    assert thumbnail.size == (120, 240)
    assert np.abs(np.asarray(thumbnail, float) - np.asarray(opened(file.read_bytes()).resize((120, 240)))).mean() < 5

    text, page = report.to_text(color=False, width=400), report.to_html()
    assert re.search(r'image of 480 × 960, \d+ kB  .*/"><script>\\x1b.jpg', text)
    assert "<script" not in page
    assert "default-src 'none'; img-src data:;" in page
    assert json.loads(json.dumps(report.to_dict()))["records"][0]["images"][0]["path"] == str(file)


@pytest.mark.parametrize(("full", "shown"), [(False, 12), (True, 14)])
def test_the_members_of_a_group_are_named(full, shown):
    spec = plait.Spec({"photos": plait.Group(plait.Take({"image": "images"}), {"image": plait.Image("image", clip())})})
    report = plait.inspect([{"images": [png(20 + seed, 9, seed) for seed in range(14)]}], spec, full=full)
    text = report.to_text(color=False)
    assert len(thumbnails(report)) == shown
    assert "photos.image images[3]  image of 23 × 9, 1 kB  in the store" in text
    assert ("and 2 more images" in text) is not full


def test_a_changed_image_is_a_finding(tmp_path):
    (file := tmp_path / "a.png").write_bytes(png(20, 20))
    data = plait.prepare([{"image": file}], image_spec())
    file.write_bytes(png(20, 20, seed=1))
    report = plait.inspect(data)
    [finding] = report.to_dict()["findings"]
    assert re.match(r"A loader would stop at record 0, field 'image': .*a.png has changed", finding)
    assert not thumbnails(report)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_chats_images_are_shown_and_the_tokens_of_each_are_folded(family, inference):
    messages = [{"role": "user", "content": "<image>Or <image>?"}, {"role": "assistant", "content": "Both."}]
    spec = plait.recipes.chat(processor(family))
    record = {"messages": messages, "images": [png(90, 60), jpeg(70, 40, orientation=6)]}
    report = plait.inspect([record], spec.for_inference() if inference else spec)
    assert [each.size for each in thumbnails(report)] == [(90, 60), (40, 70)]
    [line] = report.to_dict()["records"][0]["lines"]
    assert [run["kind"] for run in line["runs"]].count("placeholder") == 2
    assert processor(family).image_token not in report.to_text(color=False, width=2000)


def test_an_image_that_both_answers_share_is_shown_once():
    answers = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    record = {"prompt": [{"role": "user", "content": "<image>What?"}], **answers, "images": [png(90, 60)]}
    report = plait.inspect([record], plait.recipes.preference(processor("llava")))
    assert [each.size for each in thumbnails(report)] == [(90, 60)]
