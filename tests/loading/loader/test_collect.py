from collections import namedtuple

import numpy as np
import pytest
from lengths import SPECS, flat, loader, records
from support import unpadded

import plait

SKIPPED = (3, 19)
ROWS = [{"a": "not ids"} if number in SKIPPED else row for number, row in enumerate(records(20))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    spec = SPECS["drawn members"]().for_inference()
    return plait.prepare(ROWS, spec, out=tmp_path_factory.mktemp("data") / "store", on_error="skip")


def expected(fn, skipped=None):
    return [skipped if number in SKIPPED else fn(row) for number, row in enumerate(ROWS)]


def first_ids(batch):
    return np.array([row[0] for row in unpadded(batch["a"])])


@pytest.mark.parametrize("size", [{"max_tokens": 250}, {"batch_size": 4, "drop_last": True}, {"batch_size": 1}])
def test_outputs_come_in_the_sources_order_with_skipped_rows_marked(data, size):
    assert plait.collect(loader(data, **size), lambda batch: unpadded(batch["a"])) == expected(lambda row: row["a"])


def test_stacked_outputs_have_a_row_for_every_record_of_the_source(data):
    outputs = plait.collect(loader(data, max_tokens=250), first_ids)
    assert outputs.stack().tolist() == expected(lambda row: row["a"][0], -100)
    assert outputs.stack(fill=0).tolist() == expected(lambda row: row["a"][0], 0)


def test_outputs_of_differing_widths_are_filled_on_the_right(data):
    stacked = plait.collect(loader(data, max_tokens=250), lambda batch: unpadded(batch["a"])).stack()
    assert [row[row != -100].tolist() for row in stacked] == expected(lambda row: row["a"], [])
    assert stacked[:, 0].tolist() == expected(lambda row: row["a"][0], -100)


def test_tuples_and_mappings_keep_their_shape(data):
    Pair = namedtuple("Pair", "half odd")

    def fn(batch):
        return {"pair": Pair(first_ids(batch) / 2, first_ids(batch) % 2 == 1), "absent": None}

    outputs = plait.collect(loader(data, batch_size=3), fn)
    assert outputs[0] == {"pair": Pair(0.5, True), "absent": None}
    stacked = outputs.stack()
    np.testing.assert_array_equal(stacked["pair"].half, expected(lambda row: row["a"][0] / 2, np.nan))
    assert stacked["pair"].odd.tolist() == expected(lambda row: row["a"][0] % 2 == 1, False)


def test_each_record_gets_the_outputs_of_its_own_members(data):
    outputs = plait.collect(loader(data, max_tokens=300), lambda batch: unpadded(batch["g"]["text"]), group="g")
    assert outputs == expected(lambda row: [member["ids"] for member in row["members"]])


def test_tensors_come_back_without_gradients_or_the_memory_that_they_were_cut_from(data):
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding(200, 4, dtype=torch.bfloat16)

    def embed(batch):
        assert not torch.is_grad_enabled()
        return table(batch["a"]["input_ids"])[:, 0]

    outputs = plait.collect(plait.Loader(data, batch_size=2), embed)
    assert outputs[0].untyped_storage().nbytes() == 2 * 4 * 2
    wanted = expected(lambda row: table.weight[row["a"][0]], torch.full([4], torch.nan, dtype=torch.bfloat16))
    torch.testing.assert_close(outputs.stack(), torch.stack(wanted), equal_nan=True)


def test_collecting_in_mid_epoch_covers_every_record_and_leaves_the_loader_alone(data):
    batching = loader(data, batch_size=4)
    batches = iter(batching)
    delivered, state = [next(batches)], batching.state_dict()
    assert plait.collect(batching, first_ids) == expected(lambda row: row["a"][0])
    assert batching.state_dict() == state
    assert flat([*delivered, *batches]) == flat(loader(data, batch_size=4))
    assert batching.epoch == 1


@pytest.mark.parametrize(
    ("fn", "group", "words"),
    [
        (lambda batch: batch["g"]["owner"], None, "name it with group="),
        (lambda batch: first_ids(batch).mean(), None, "an entry for each record"),
        (lambda batch: None, None, "returned None"),
        (first_ids, "gg", "no group 'gg'. The nearest is 'g'"),
    ],
)
def test_outputs_that_cannot_be_matched_to_records_are_refused(data, fn, group, words):
    with pytest.raises(plait.Error, match=words):
        plait.collect(loader(data, batch_size=20), fn, group=group)


def test_text_cannot_be_stacked(data):
    with pytest.raises(plait.Error, match="Only numbers"):
        plait.collect(loader(data, batch_size=1), lambda batch: ["yes"]).stack()


def test_one_rank_of_several_cannot_collect_alone(data):
    with pytest.raises(plait.Error, match="world_size=1"):
        plait.collect(loader(data, batch_size=2, rank=0, world_size=2), first_ids)
