import copy
import random

import pytest
from support import plain

import plait

torch = pytest.importorskip("torch")

from plait.compat import extensible
from plait.compat.extensible import SuperTokenCollator

FEATURE = {
    "input_ids": [5, 100, 100, 6],
    "labels": [-100, -100, -100, 6],
    "placeholder_indices": [1, 2],
    "super_input_ids": [[7, 8, 9]],
    "super_token_indices": [[0, 2]],
}


def random_feature(rng):
    chunks = [rng.choices(range(50), k=rng.randint(1, 9)) for _ in range(rng.randint(0, 3))]
    selections = [rng.sample(range(len(chunk)), rng.randint(0, len(chunk))) for chunk in chunks]
    count = sum(map(len, selections))
    ids = rng.choices(range(50), k=count + rng.randint(1, 6))
    return {
        "input_ids": ids,
        "labels": [rng.choice([-100, token]) for token in ids],
        "placeholder_indices": sorted(rng.sample(range(len(ids)), count)),
        "super_input_ids": chunks,
        "super_token_indices": selections,
    }


def slow_collate(features, pad, masked, ignored):
    width = max(len(one["input_ids"]) for one in features)
    gaps = [(width - len(one["input_ids"]), one) for one in features]
    pairs = [
        (chunk, selection)
        for one in features
        for chunk, selection in zip(one["super_input_ids"], one["super_token_indices"], strict=True)
        if selection
    ]
    longest = max((len(chunk) for chunk, _ in pairs), default=0)
    return {
        "input_ids": [[pad] * gap + one["input_ids"] for gap, one in gaps],
        "attention_mask": [[masked] * gap + [1] * (width - gap) for gap, _ in gaps],
        "labels": [[ignored] * gap + one["labels"] for gap, one in gaps],
        "placeholder_indices": [[index + gap for index in one["placeholder_indices"]] for gap, one in gaps],
        "super_input_ids": [chunk + [pad] * (longest - len(chunk)) for chunk, _ in pairs],
        "super_attention_mask": [[1] * len(chunk) + [masked] * (longest - len(chunk)) for chunk, _ in pairs],
        "super_token_indices": [selection for _, selection in pairs],
    }


def test_the_batch_equals_a_slow_collators():
    rng = random.Random(0)
    for _ in range(200):
        features = [random_feature(rng) for _ in range(rng.randint(1, 4))]
        before, values = copy.deepcopy(features), rng.choice([(0, 0, -100), (3, -1, -7)])
        assert plain(SuperTokenCollator(*values)(features)) == slow_collate(features, *values)
        assert features == before


def test_a_batch_without_chunks_or_labels_has_empty_integer_rectangles():
    feature = {"input_ids": [5], "placeholder_indices": [], "super_input_ids": [], "super_token_indices": []}
    batch = SuperTokenCollator(0)([feature])
    assert batch["labels"] is None
    for key in ("super_input_ids", "super_attention_mask"):
        assert (batch[key].shape, batch[key].dtype) == ((0, 0), torch.int64)


def test_position_ids_count_from_the_first_real_token_when_asked_for():
    longer = FEATURE | {"input_ids": [5, 100, 100, 6, 7, 8], "labels": [-100] * 6}
    batch = SuperTokenCollator(0, position_ids=True)([FEATURE, longer])
    assert batch["position_ids"].tolist() == [[0, 0, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"placeholder_indices": [1]}, "Row 1 of the batch has 1 placeholder_indices but 2 super_token_indices"),
        ({"placeholder_indices": [1, 4]}, "has 4, outside prompt 1"),
        ({"placeholder_indices": [-1, 2]}, "has -1, outside prompt 1"),
        ({"super_token_indices": [[0, 3]]}, "has 3, outside chunk 1"),
        ({"super_token_indices": [[0], [2]]}, "1 chunks but 2 lists"),
        ({"labels": [6]}, "1 labels but 4 input_ids"),
        ({"labels": None}, "Feature 1 of the batch has no 'labels'"),
    ],
)
def test_what_would_misalign_a_row_is_named(change, message):
    with pytest.raises(plait.Error, match=message):
        SuperTokenCollator(0)([FEATURE, FEATURE | change])


def test_the_helpers_work_at_any_depth_and_on_empty_lists():
    nested = [[[1], [2, 3]], [[]]]
    assert extensible.get_max_length_in_nested_lists(nested) == 2
    assert extensible.get_attention_mask_from_nested_lists(nested) == [[[1], [1, 1]], [[]]]
    assert extensible.pad_nested_lists(nested, 2, 0) == [[[1, 0], [2, 3]], [[0, 0]]]
    assert extensible.pad_nested_lists(nested, 2, 0, "left") == [[[0, 1], [2, 3]], [[0, 0]]]
    with pytest.raises(plait.Error, match="must be a list"):
        extensible.pad_nested_lists("text", 2, 0)
