import random

import pytest
from fairseq_stand_ins import BOS, EOS, PAD, SIZE, Bpe, Dictionary
from support import plain, sentence

import plait

torch = pytest.importorskip("torch")

from plait.compat.ofa import COLADataset, Trie, collate


def encode(text):
    return [int(token) for token in Bpe().encode(text).split()]


def dataset(rows, *, answers=("no", "yes"), allowed=None, **options):
    trie = Trie(EOS)
    for answer in allowed or answers:
        trie.insert([BOS, *encode(f" {answer}"), EOS])
    return COLADataset("train", rows, Bpe(), Dictionary(), constraint_trie=trie, answers=answers, **options)


def allowed_ids(mask):
    return [row.nonzero().flatten().tolist() for row in mask]


@pytest.mark.parametrize("prompt_type", ["none", "src", "prev_output"])
def test_the_batch_equals_a_slow_collators(prompt_type):
    rng = random.Random(0)
    rows = [(f" {sentence(rng).title()}  ", rng.choice("01")) for _ in range(5)]
    data = dataset(rows, prompt_type=prompt_type, max_src_length=6)
    batch = data.collater(list(data))

    words = [" ".join(text.lower().split()[:6]) for text, _ in rows]
    sources = [[BOS, *encode(f' is the text " {text} " grammatically correct?'), EOS] for text in words]
    leads = [{"none": [BOS], "src": source, "prev_output": source[:-1]}[prompt_type] for source in sources]
    answers = [{"0": "no", "1": "yes"}[label] for _, label in rows]
    targets = [[PAD] * (len(lead) - 1) + encode(f" {answer}") for lead, answer in zip(leads, answers, strict=True)]

    def padded(lists):
        return [row + [PAD] * (max(map(len, lists)) - len(row)) for row in lists]

    masks = batch.pop("constraint_masks")
    assert plain(batch) == {
        "nsentences": 5,
        "ntokens": 5,
        "net_input": {
            "src_tokens": padded(sources),
            "src_lengths": list(map(len, sources)),
            "prev_output_tokens": padded(leads),
        },
        "ref_dict": [{answer: 1.0} for answer in answers],
        "target": padded(targets),
    }
    assert (masks.dtype, masks.shape[2]) == (torch.bool, SIZE)
    for mask, lead in zip(masks, leads, strict=True):
        assert allowed_ids(mask[: len(lead)]) == [[]] * (len(lead) - 1) + [encode(" no yes")]
        assert mask[len(lead) :].all()


def test_labels_may_be_integers_or_missing():
    data = dataset([("owls", "1"), ("owls", 1), ("owls", None), ("owls", -1)])
    batch = data.collater(list(data))
    assert batch["target"].tolist() == [encode(" yes"), encode(" yes"), [PAD], [PAD]]
    assert batch["ntokens"] == 2
    assert allowed_ids(batch["constraint_masks"][:, 0]) == [encode(" no yes")] * 4


def test_an_answer_of_several_tokens_is_constrained_at_each():
    item = dataset([("owls", 1)], answers=("not at all", "not bad"))[0]
    assert item["prev_output_tokens"].tolist() == [BOS, *encode(" not")]
    assert item["target"].tolist() == encode(" not bad")
    assert allowed_ids(item["constraint_mask"]) == [encode(" not"), sorted(encode(" at bad"))]


def test_the_models_limit_cuts_the_sentence_and_spares_the_prompt():
    source = dataset([("owls " + "1984," * 900, 0)], max_positions=20)[0]["source"].tolist()
    start, end = [BOS, *encode(' is the text " owls')], [*encode(' " grammatically correct?'), EOS]
    assert (len(source), source[: len(start)], source[-len(end) :]) == (20, start, end)


def test_pad_to_length_sets_the_widths():
    data = dataset([("owls", 0)])
    batch = data.collater([data[0]], pad_to_length={"source": 30, "target": 4})
    assert batch["net_input"]["src_tokens"].shape == (1, 30)
    assert batch["target"].shape == batch["constraint_masks"].shape[:2] == (1, 4)
    assert data.collater([data[0]], pad_to_length=30)["target"].shape == (1, 30)


def test_samples_without_targets_count_their_source_tokens():
    batch = collate([{"source": torch.tensor([0, 7, 2])}, {"source": torch.tensor([0, 2])}], PAD, EOS)
    assert (batch["ntokens"], batch["target"], batch["constraint_masks"]) == (5, None, None)
    assert collate([], PAD, EOS) == {}


def test_a_bad_label_or_option_is_named():
    with pytest.raises(plait.RecordError, match=r"row 0.*'2' is not a label"):
        dataset([("owls", "2")])[0]
    with pytest.raises(plait.RecordError, match="does not allow the answer"):
        dataset([("owls", 1)], allowed=["no"])[0]
    with pytest.raises(plait.Error, match="nearest is 'prev_output'"):
        dataset([], prompt_type="prev-output")
    with pytest.raises(plait.Error, match="no room for a sentence"):
        dataset([], max_positions=8)


def test_the_trie_lists_ids_in_insertion_order_and_ends_unknown_prefixes():
    trie = Trie(EOS)
    for word in ([0, 9, 2], torch.tensor([0, 4, 5, 2]), [0, 9, 3, 2]):
        trie.insert(word)
    assert [trie.get_next_layer(prefix) for prefix in ([], [0], [0, 9], [0, 8])] == [[0], [9, 4], [2, 3], [EOS]]
