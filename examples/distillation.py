"""Offline distillation: keep a teacher's top tokens for every label, then train a student without the teacher."""

import copy
import tempfile
from pathlib import Path

import torch
from common import DEVICE, flags, print_control, split, train
from transformers import AutoModelForCausalLM

import plait
from plait import ops

TOP = 16


def top_tokens(logits, labels):
    log_probs, ids = logits.log_softmax(-1).topk(TOP)
    return ids.int(), log_probs.half()


def with_teacher(teacher, data):
    """Run the teacher once. Its outputs belong to the labels, so they fit any later order and layout."""
    loader = plait.Loader(data, max_tokens=2048, shuffle=False)
    outputs = plait.collect(
        loader, lambda batch: ops.at_labels(teacher, batch.to(DEVICE).main, top_tokens), per="label"
    )
    ids, log_probs = outputs.unzip()
    return data.with_values({"top_ids": ids, "top_log_probs": log_probs}, per="label")


def divergence(logits, labels, top_ids, top_log_probs):
    """For some labels at a time: the Kullback-Leibler divergence from the teacher's top tokens, scaled to sum to 1."""
    teacher = top_log_probs.float().log_softmax(-1)
    return (teacher.exp() * (teacher - logits.log_softmax(-1).gather(-1, top_ids.long()))).sum(-1)


def losses_of(student, batch):
    """Each record's mean divergence."""
    values = {name: batch[name] for name in ("top_ids", "top_log_probs")}
    return ops.at_labels(student, batch.main, divergence, **values).sum(1) / (batch["labels"] != -100).sum(1)


def misaligned(batch):
    """Give each label the teacher's outputs for the label after it, which is the usual slip in code for this."""
    is_label = batch["labels"] != -100
    for name in ("top_ids", "top_log_probs"):
        batch[name][is_label] = batch[name][is_label].roll(-1, 0)
    return batch


def main():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser = flags(__doc__, sample="chat.jsonl", model=model, steps=20, batch_size=4, learning_rate=3e-4)
    parser.add_argument(
        "--layers", type=int, default=6, help="how many of the teacher's first layers the student keeps"
    )
    parser.add_argument("--records", type=int, default=200, help="the most to use")
    args = parser.parse_args()
    torch.manual_seed(0)
    teacher = plait.compact(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE))
    cut_down = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, num_hidden_layers=args.layers)
    student, control = plait.compact(copy.deepcopy(cut_down).to(DEVICE)), plait.compact(cut_down.to(DEVICE))

    spec = plait.recipes.chat(args.model, max_length=128, cut_answer=True)
    seen, unseen = split(args, spec)
    seen, unseen = seen[: args.records], unseen[: args.records // args.hold_out]
    held_out = plait.Loader(with_teacher(teacher, plait.prepare(unseen, spec)), max_tokens=2048, shuffle=False)

    def evaluate(model):
        return plait.collect(held_out, lambda batch: losses_of(model, batch.to(DEVICE))).stack()

    with tempfile.TemporaryDirectory() as folder:
        with_teacher(teacher, plait.prepare(seen, spec)).save(Path(folder, "taught"))
        del teacher
        data = plait.load(Path(folder, "taught"))  # as another job would, on another day

        print(f"before: divergence {evaluate(student).mean():.3f} on {len(unseen)} chats")
        train(student, lambda model, batch: losses_of(model, batch).mean(), data, args)
        right = evaluate(student)
        print(f"after: divergence {right.mean():.3f} on {len(unseen)} chats")
        print("prediction: the first chats' divergences are", [round(each, 2) for each in right[:5].tolist()])

        train(control, lambda model, batch: losses_of(model, misaligned(batch)).mean(), data, args, "control step")
        print_control("when the teacher's outputs are off by one label", right, evaluate(control))


if __name__ == "__main__":
    main()
