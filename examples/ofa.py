"""OFA: classify with a prompt whose answer is constrained to a few words, then label held-out texts."""

import copy

import torch
from common import DEVICE, flags, print_control, shuffled, split, train
from transformers import AutoModelForSeq2SeqLM

import plait
from plait import ops


def loss_of(model, batch):
    """Cross-entropy over the allowed ids alone, from logits at the answer's places alone."""
    return -ops.label_log_probs(model, batch.main, choices=batch["choices"]).sum(1).mean()


def classify(model, batch):
    """For each record: the number of the likeliest answer, and that of the right one."""
    return ops.choice_scores(model, batch.main, batch["choices"]).argmax(1), batch["choices"]["gold"]


def main():
    parser = flags(
        __doc__, sample="sentiment.jsonl", model="google/flan-t5-small", steps=40, batch_size=16, learning_rate=2e-4
    )
    parser.add_argument("--task", default="sst2", help="cola, sst2, mrpc, qqp, mnli, qnli or rte")
    parser.add_argument("--columns", nargs="+", help="for a file with no header, such as: sentence label")
    parser.add_argument("--decoder", default="none", help="what precedes the answer: none, src or prev_output")
    args = parser.parse_args()
    torch.manual_seed(0)
    pretrained = AutoModelForSeq2SeqLM.from_pretrained(args.model).to(DEVICE)
    model, control = plait.compact(copy.deepcopy(pretrained)), plait.compact(pretrained)

    spec = plait.recipes.constrained(args.model, task=args.task, decoder=args.decoder)
    seen, unseen = split(args, spec, columns=args.columns)
    held_out = plait.Loader(plait.prepare(unseen, spec.for_inference()), max_tokens=2048, shuffle=False)

    def classify_all(model):
        predicted, gold = plait.collect(held_out, lambda batch: classify(model, batch.to(DEVICE))).stack()
        return predicted, (predicted == gold).float()

    def evaluate(when):
        predicted, right = classify_all(model)
        print(f"{when}: accuracy {right.mean():.3f} on {len(right)} texts")
        return predicted, right

    evaluate("before")
    train(model, loss_of, plait.prepare(seen, spec), args)
    predicted, right = evaluate("after")
    print("prediction: the first texts get answers number", predicted[:10].tolist())

    train(control, loss_of, plait.prepare(shuffled(seen, "label", "label_name"), spec), args, "control step")
    print_control("when trained on shuffled labels", right, classify_all(control)[1])


if __name__ == "__main__":
    main()
