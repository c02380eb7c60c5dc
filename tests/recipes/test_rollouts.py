"""`recipes.rollouts`: every layout and container against a slow oracle, and what it refuses."""

import math
import random

import numpy as np
import pytest
from support import plain, write_jsonl

import plait
from plait import Value, recipes

VALUES = {"advantage": "advantage", "logp": "logp", "top": Value("top", "int64", size=2)}
BIG = 2**40 + 1  # no float32 holds it
WHOLE = {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]}
SIDES = {"prompt_ids": [5, 6], "completion_ids": [7, 8]}


def collate(records, **options):
    return recipes.rollouts(**options).collate(records, return_tensors="np")


def random_rollout(rng):
    """Return a record in some layout, and for each real token its id, label, advantage, logp and top."""
    prompt, completion, advantage = rng.randint(1, 5), rng.randint(0, 6), rng.randint(-8, 8) / 4
    before, after = rng.choice([0, 2]), rng.choice([0, 3])
    start, stop = before + prompt, before + prompt + completion
    ids = [rng.randrange(70_000) for _ in range(stop + after)]
    real = [int(before <= at < stop) for at in range(len(ids))]
    learnt = [int(start <= at < stop and rng.random() < 0.7) for at in range(len(ids))]
    spans = [range(len(ids)), [at for at in range(len(ids)) if learnt[at]]]
    if rng.random() < 0.5:
        record = {"input_ids": ids, rng.choice(["loss_mask", "completion_mask"]): learnt}
        record |= {"attention_mask": real} if before or after else {}
    else:
        record = {"prompt_ids": ids[:start], "completion_ids": ids[start:]}
        record |= {"prompt_mask": real[:start], "completion_mask": real[start:]}
        record[rng.choice(["tool_mask", "env_mask", "loss_mask"])] = learnt[start:stop] + [1] * after  # as TRL pads it
        spans.append(range(start, len(ids)))
    with_logp, with_top = rng.choice(spans), rng.choice(spans)
    record |= {"advantage": advantage, "logp": [-1 - at / 2 for at in with_logp]}
    record["top"] = [[BIG + at, -1] for at in with_top]
    tokens = [
        (
            ids[at],
            ids[at] if learnt[at] else -100,
            advantage * learnt[at],
            -1 - at / 2 if at in with_logp else 0,
            [BIG + at, -1] if at in with_top else [0, 0],
        )
        for at in range(before, stop)
    ]
    return record, tokens


def assert_holds(batch, rollouts, layout):
    rows = [[token for tokens in rollouts for token in tokens]] if "layout" in layout else rollouts
    width = batch["input_ids"].shape[1]
    for row, tokens in enumerate(rows):
        padding = [(3, -100, 0, 0, [0, 0])] * (width - len(tokens))
        found = zip(*(batch[key][row].tolist() for key in ("input_ids", "labels", *VALUES)), strict=True)
        assert list(found) == (padding + tokens if "padding_side" in layout else tokens + padding)


LAYOUTS = [{}, {"padding_side": "left"}, {"layout": "packed", "pad_to_multiple_of": 8}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("container", ["list", "numpy", "torch", "mixed"])
def test_every_layout_of_a_record_equals_a_slow_oracle(container, layout):
    convert = pytest.importorskip("torch").tensor if container == "torch" else np.array
    rng = random.Random(container)
    for _ in range(20):
        records, rollouts = zip(*(random_rollout(rng) for _ in range(rng.randint(1, 6))), strict=True)
        share = {"list": 0, "mixed": 0.5}.get(container, 1)
        records = [{key: convert(v) if rng.random() < share else v for key, v in each.items()} for each in records]
        batch = collate(records, values=VALUES, pad_id=3, **layout)
        assert_holds(batch, list(rollouts), layout)
        assert batch.keys() - batch.main.keys() == VALUES.keys()
        assert [batch[key].dtype for key in VALUES] == [np.float32, np.float32, np.int64]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_stores_of_files_and_of_arrays_give_the_same_when_joined(tmp_path, layout):
    rng, spec = random.Random(0), recipes.rollouts(values=VALUES, pad_id=3, **layout)
    records, rollouts = zip(*(random_rollout(rng) for _ in range(40)), strict=True)
    plait.prepare(write_jsonl(tmp_path / "a.jsonl", records[:20]), spec, out=tmp_path / "store", part_records=7)
    arrays = [{key: np.array(value) for key, value in record.items()} for record in records[20:]]
    data = plait.concat([plait.load(tmp_path / "store"), plait.prepare(arrays, spec)])
    assert (data.spec, len(data)) == (spec, 40)
    for batch in plait.Loader(data, batch_size=6, return_tensors="np"):
        assert_holds(batch, [rollouts[number] for number in batch.info.records], layout)
    (stream,) = plait.inspect(data).to_dict()["streams"]
    assert stream["supervised_tokens"] == sum(token[1] != -100 for tokens in rollouts for token in tokens)


def test_a_filler_has_no_labels_and_zero_values():
    data = plait.prepare(
        [SIDES | {"advantage": 1, "logp": [-1, -2], "top": [[1, 2]] * 2}], recipes.rollouts(values=VALUES)
    )
    batches = [next(iter(plait.Loader(data, batch_size=1, rank=n, world_size=2, return_tensors="np"))) for n in (0, 1)]
    (filler,) = [batch for batch in batches if batch.info.filler]
    assert (filler["labels"] == -100).all()
    assert not any(filler[key].any() for key in VALUES)


def test_tensors_may_need_gradients_or_be_bfloat16():
    torch = pytest.importorskip("torch")
    logp = torch.tensor([-1.5, -2.0], dtype=torch.bfloat16, requires_grad=True)
    record = SIDES | {"completion_mask": torch.ones(2), "logp": logp, "each": list(logp), "advantage": logp.sum()}
    batch = collate([record], values=["logp", "each", "advantage"])
    assert batch["logp"].tolist() == batch["each"].tolist() == [[0, 0, -1.5, -2]]
    assert batch["advantage"].tolist() == [[0, 0, -3.5, -3.5]]


def test_a_sample_of_trls_asynchronous_trainer_is_read_with_its_other_columns():
    record = {
        "input_ids": np.array([5, 6, 7]),
        "completion_mask": np.array([0, 0, 1]),
        "old_log_probs": np.array([0, 0, -1], np.float32),
        "ref_log_probs": np.zeros(3),
        "sampling_mask": np.zeros(0, np.int64),
        "sampling_mask_counts": np.zeros(3, np.int64),
        "sampler_ids": np.array([[-1, -1], [-1, -1], [7, -1]]),
        "sampler_log_probs": np.array([[-np.inf, -np.inf], [-np.inf, -np.inf], [-1, -np.inf]]),
        "completion": "seven",
        "advantage": 1.0,
        "advantages": [1.0],
        "reward": 1.0,
        "group_id": 3,
        "metrics": {"reward": 1.0},
    }
    values = {"old": "old_log_probs", "advantage": "advantage", "top": Value("sampler_log_probs", "float16", size=2)}
    data = plait.prepare([record], recipes.rollouts(values=values))
    for batch in (collate([record], values=values), *plait.Loader(data, batch_size=1, return_tensors="np")):
        assert plain([batch["old"], batch["top"]]) == [[[0, 0, -1]], [[[0, 0], [0, 0], [-1, -math.inf]]]]


@pytest.mark.parametrize(
    ("record", "ids", "labels", "values"),
    [
        (SIDES | {"completion_ids": [], "v": []}, [5, 6], [-100] * 2, [0, 0]),
        (SIDES | {"completion_ids": [], "v": None}, [5, 6], [-100] * 2, [0, 0]),
        (SIDES | {"completion_mask": [0, 0], "v": [-1, -2]}, [5, 6], [-100] * 2, [0, 0]),  # TRL's truncated ones
        (SIDES | {"completion_mask": [0, 1], "v": [None, -2]}, [5, 6, 7, 8], [-100, -100, -100, 8], [0, 0, 0, -2]),
        (SIDES | WHOLE | {"v": 2}, [5, 6, 7, 8], [-100, -100, 7, 8], [0, 0, 2, 2]),
        (WHOLE | {"loss_mask": [0] * 4, "v": math.nan}, [5, 6, 7, 8], [-100] * 4, [0] * 4),
        (WHOLE | {"loss_mask": [1] * 4, "v": [None, 1, 2, 3]}, [5, 6, 7, 8], [-100, 6, 7, 8], [0, 1, 2, 3]),
        (WHOLE | {"loss_mask": [1, 0, 0, 1], "v": 2}, [5, 6, 7, 8], [-100, -100, -100, 8], [0, 0, 0, 2]),
        (WHOLE | {"loss_mask": [0, 1, 1, 1], "v": [1, 2, 3]}, [5, 6, 7, 8], [-100, 6, 7, 8], [0, 1, 2, 3]),
        (WHOLE | {"tool_mask": [1, 1, 0, 1], "v": [4]}, [5, 6, 7, 8], [-100, -100, -100, 8], [0, 0, 0, 4]),
        (WHOLE | {"attention_mask": [0, 0, 1, 1], "v": 2}, [7, 8], [-100, 8], [0, 2]),
        (WHOLE | {"attention_mask": [1, 1, 1, 0], "v": [4]}, [5, 6, 7], [-100, -100, 7], [0, 0, 4]),
    ],
)
def test_rare_rollouts_come_out_right(record, ids, labels, values):
    batch = collate([record], values=["v"])
    assert plain([batch["input_ids"], batch["labels"], batch["v"]]) == [[ids], [labels], [values]]


@pytest.mark.parametrize("convert", [lambda value: value, np.array], ids=["list", "numpy"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "'input_ids': it is missing.*recipes.chat"),
        ({"prompt_ids": [5]}, "'completion_ids': it is missing"),
        ({"input_ids": [5, 6], "tool_mask": [1, 1]}, "'loss_mask': it is missing"),
        ({"input_ids": [], "loss_mask": []}, "'input_ids': it has no tokens"),
        (WHOLE | {"input_ids": [5, 6, -100, 8]}, "'input_ids': it must be a list of token ids"),
        (WHOLE | {"input_ids": [5, 6, 2**32, 8]}, "'input_ids': it must be a list of token ids"),
        (WHOLE | {"input_ids": [[5, 6, 7, 8]]}, "'input_ids': it must be a list of token ids"),
        (SIDES | {"prompt_ids": [5.5]}, "'prompt_ids': it must be a list of token ids"),
        (SIDES | {"prompt_ids": []}, "'prompt_ids': it leaves the prompt without tokens"),
        (SIDES | {"prompt_mask": [0, 0]}, "'prompt_mask': it leaves the prompt without tokens"),
        (SIDES | {"prompt_mask": [1, 0]}, "'prompt_mask': it must mark one run"),
        (SIDES | {"env_mask": [1]}, "'env_mask': its 1 entries do not line up"),
        (SIDES | {"loss_mask": [0, 1, 1, 1]}, "'loss_mask': it marks tokens of the prompt"),
        (SIDES | {"input_ids": [5, 6, 7]}, "'input_ids': it is not prompt_ids followed by"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "'completion_mask': its 1 entries do not line up"),
        (WHOLE | {"loss_mask": [0, 0, 0.5, 1]}, "'loss_mask': it must be a list of zeros and ones"),
        (WHOLE | {"loss_mask": [0, 0, 2, 1]}, "'loss_mask': it must be a list of zeros and ones"),
        (WHOLE | {"prompt_mask": [0, 1]}, "'prompt_mask': nothing reads this column"),
        (WHOLE | {"labels": [-100, -100, -100, 8]}, "'labels': nothing reads this column"),
        (SIDES | {"sampling_mask": [[7], [8]]}, "'sampling_mask': nothing reads this column"),
        (SIDES | {"pixel_values": [0.5]}, "'pixel_values': nothing reads this column"),
        (WHOLE | {"v": None}, "'v': it is empty"),
        (WHOLE | {"v": [1, 2, 3]}, "'v': its 3 entries.*shifted"),
        (WHOLE | {"loss_mask": [1, 1, 1, 0], "v": [1, 2, 3]}, "'v': its 3 entries.*shifted"),
        (SIDES | {"v": [1]}, "'v': its 1 entries"),
        (SIDES | {"v": [None, 1]}, "'v': it is NaN or None for a token to learn"),
        (SIDES | {"v": math.nan}, "'v': it is NaN or None for a token to learn"),
        (SIDES | {"v": [-math.inf, 1]}, "'v': each number must be a finite number"),
        (SIDES | {"v": "high"}, "'v': it must hold numbers"),
        (WHOLE | {"v": [[1, 2, 3]] * 2}, r"'v': it has the shape \[2, 3\].*Value\('v', 'int64', size=3\)"),
    ],
)
def test_a_doubtful_rollout_is_refused(record, message, convert):
    record = {key: convert(value) if isinstance(value, list) else value for key, value in record.items()}
    with pytest.raises(plait.RecordError, match=f"record 1, field {message}"):
        collate([SIDES | {"v": 1}, {"v": 1} | record], values=["v"])


def test_a_long_rollout_is_cut_only_on_request():
    record = SIDES | {"v": [1, 2]}
    for limit in ({"max_length": 3}, {"width": 3}):
        with pytest.raises(plait.RecordError, match="it has 4 tokens, and the limit is 3"):
            collate([record], values=["v"], **limit)
    batch = collate([record], values=["v"], max_length=3, cut="end")
    assert plain([batch["labels"], batch["v"]]) == [[[-100, -100, 7]], [[0, 0, 1]]]
    with pytest.raises(plait.RecordError, match="the cut takes all its labels"):
        collate([record], max_length=2, cut="end")
    with pytest.warns(UserWarning, match="Skipped 1 of 2"):
        data = plait.prepare([record, SIDES | {"prompt_ids": [5]}], recipes.rollouts(max_length=3, too_long="skip"))
    assert (len(data), data.summary.reasons) == (1, {"too long": 1})


def test_inference_gives_the_tokens_before_the_last_answer():
    turns = {"input_ids": [4, 5, 6, 7, 8], "loss_mask": [0, 1, 0, 1, 1]}
    spec = recipes.rollouts(values=["v"], layout="packed", max_length=5)
    batch = spec.for_inference().collate([turns, SIDES, {"prompt_ids": [9]}], return_tensors="np")
    assert plain(batch) == {
        "input_ids": [[4, 5, 6], [0, 5, 6], [0, 0, 9]],
        "attention_mask": [[1, 1, 1], [0, 1, 1], [0, 0, 1]],
    }
    with pytest.raises(plait.RecordError, match="it has 3 tokens, and the limit is 2"):
        spec.for_inference(max_new_tokens=3).collate([turns], return_tensors="np")


@pytest.mark.parametrize(
    ("values", "message"),
    [("advantage", "values must list columns"), (["labels"], "already"), ({"v": 1}, "values must map names")],
)
def test_wrong_values_are_refused(values, message):
    with pytest.raises(plait.SpecError, match=message):
        recipes.rollouts(values=values)


@pytest.mark.parametrize(
    ("completions", "is_padded"),
    [
        ([[5, 2, 2, 2, 2, 2], [5, 6, 7, 8, 9, 2]], True),  # the stop token pads
        ([[5, 2, 0, 0, 0, 0], [5, 6, 7, 2, 0, 0], [5, 6, 7, 8, 9, 9]], True),
        ([[5, 7, 7, 7, 7, 7], [5, 7, 6, 7, 7, 7]], False),  # a model repeats an ordinary token
        ([[5, 7, 7, 7, 7, 7], [5, 6, 8, 8, 9, 2]], False),
        ([[5, 1, 0, 0], [5, 9, 1, 0]], False),
        ([[5, 7, 7, 7, 7, 7], [6, 7, 7, 7, 7, 7]], False),
    ],
)
def test_completions_that_generate_has_padded_need_their_mask(completions, is_padded):
    spec, records = plait.recipes.rollouts(), [{"prompt_ids": [3], "completion_ids": ids} for ids in completions]
    if is_padded:
        with pytest.raises(plait.RecordError, match="seems to be padded"):
            spec.collate(records, return_tensors="np")
        records = [record | {"completion_mask": [1] * 6} for record in records]
    assert spec.collate(records, return_tensors="np")["labels"][:, 1:].tolist() == completions
