import copy
import re
import runpy
import sys
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import transformers
from support import tokenizer
from tiny_models import tiny

import plait

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = {
    "simlm": {"--model": "bert"},
    "simlm_pretraining": {"--model": "bert"},
    "simlm_reranker": {"--model": "bert"},
    "extensible_tokenization": {"--model": "gpt2", "--encoder": "bert"},
    "brio": {"--model": "t5"},
    "ofa": {"--model": "t5"},
    "coencoder": {"--model": "gpt2", "--encoder": "bert"},
}
CONTROL = r"^control: (\S+) against (\S+) .+, difference (\S+), standard error (\d+\.\d+)$"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    small = copy.deepcopy(tokenizer(str(files("plait") / "_sample" / "tokenizer")))
    small.add_special_tokens({"mask_token": "<mask>"})
    for kind in ("bert", "gpt2", "t5", "llama"):
        tiny(kind, len(small)).save_pretrained(folder / kind)
        small.save_pretrained(folder / kind)
    return folder


@pytest.mark.parametrize("example", MODELS)
def test_an_example_learns_predicts_and_prints_its_control(example, models, monkeypatch, capsys):
    flags = [str(word) for flag, kind in MODELS[example].items() for word in (flag, models / kind)]
    steps = "40" if "--encoder" in flags else "20"  # the others train twice, once for the control
    rate = "0.01"
    if example == "simlm_reranker":  # a random cross-encoder stays at chance for longer
        steps, rate = "80", "0.003"
    monkeypatch.setattr(sys, "argv", [example, *flags, "--steps", steps, "--learning-rate", rate])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)$", printed, re.MULTILINE)]
    assert losses[-1] < losses[0]
    assert re.findall(r"^(before|after|prediction):", printed, re.MULTILINE) == ["before", "after", "prediction"]
    (control,) = re.findall(CONTROL, printed, re.MULTILINE)
    right, wrong, difference, _ = map(float, control)
    assert difference == pytest.approx(right - wrong, abs=0.002)


def run_example(name, monkeypatch, capsys, *flags):
    """Return the figure before and after training, and the control's."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"^(?:before|after): \w+ (\S+)", printed, re.MULTILINE))
    [(right, wrong, _, _)] = re.findall(CONTROL, printed, re.MULTILINE)
    assert float(right) == after
    return before, after, float(wrong)


@pytest.mark.newest
def test_a_student_comes_nearer_to_its_teacher_than_one_with_misaligned_values(models, monkeypatch, capsys):
    flags = "--model", models / "llama", "--layers", 1, "--steps", 60, "--learning-rate", 0.01
    before, after, control = run_example("distillation", monkeypatch, capsys, *flags)
    assert after < min(before, control)


@pytest.mark.newest
def test_a_model_names_pictures_better_than_one_that_saw_them_shuffled(tmp_path, monkeypatch, capsys):
    import vision

    vision.model("smolvlm", hidden_size=32).save_pretrained(tmp_path)
    vision.processor("smolvlm").save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--pixels", 16, "--steps", 20, "--learning-rate", 0.01
    before, after, control = run_example("pictures", monkeypatch, capsys, *flags)
    assert after > max(before, control)


@pytest.mark.newest
def test_grpo_raises_a_reward_that_shuffled_rewards_do_not(models, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    grpo = runpy.run_path(str(EXAMPLES / "grpo.py"))
    grpo["train"].__globals__["reward"] = lambda number, reply: reply.count("e") / 8  # a random model cannot count
    small = transformers.AutoTokenizer.from_pretrained(models / "llama", padding_side="left")
    args = Namespace(steps=25, prompts=2, samples=8, learning_rate=0.02)
    rewards = []
    for shuffled in (False, True):
        model = plait.compact(transformers.AutoModelForCausalLM.from_pretrained(models / "llama"))
        grpo["train"](model, small, range(1, 9), args, shuffle_rewards=shuffled)
        rewards.append(grpo["roll_out"](model, small, [20], 32)[1].mean())
    assert rewards[0] > 1.5 * rewards[1]
    assert [grpo["reward"](41, reply) for reply in ("After 41 is 42.", "42 or 43", "420")] == [1, 0, 0]


@pytest.fixture
def common():
    return runpy.run_path(str(EXAMPLES / "common.py"))


def test_shuffling_moves_every_records_column_and_nothing_else(common):
    records = common["shuffled"]([{"text": number, "label": number} for number in range(9)], "label", "absent")
    assert [record["text"] for record in records] == sorted(record["label"] for record in records) == list(range(9))
    assert all(record["text"] != record["label"] for record in records)


@pytest.mark.parametrize(("groups", "error"), [(None, "0.5774"), ("aabbc", "1.0000")])
def test_a_controls_error_is_paired_and_takes_a_group_as_one(common, groups, error, capsys):
    wrong = torch.tensor([10.0, 20, 30, 40, 50])
    common["print_control"]("shuffled", wrong + torch.tensor([1, 1, 3, 3, torch.nan]), wrong, groups)
    assert re.findall(CONTROL, capsys.readouterr().out) == [("27.000", "25.000", "+2.0000", error)]
