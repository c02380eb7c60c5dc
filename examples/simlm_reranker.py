"""SimLM's reranker: train a cross-encoder to put the positive first, then rerank held-out queries' passages."""

import copy

import torch
from common import DEVICE, flags, print_control, shuffled, split, train, with_positives
from transformers import AutoModelForSequenceClassification

import plait
from plait import ops


def relevance(model, batch):
    """A row for each query, with its positive's score first."""
    passages = batch["passages"]
    return ops.regroup(model(**passages["text"]).logits[:, 0], passages, fill=-torch.inf)[0]


def loss_of(model, batch):
    return -relevance(model, batch).log_softmax(1)[:, 0].mean()


def rank_of_positive(model, loader):
    def rank(batch):
        scores = relevance(model, batch.to(DEVICE))
        return (scores >= scores[:, :1]).sum(1)

    return plait.collect(loader, rank).stack()


def with_negatives(records, count):
    """Records that have only positives take the next records' as their negatives."""
    if records[0].keys() != {"query", "pos"}:
        return records
    ring = [record["pos"][0] for record in records + records[:count]]
    return [
        {"query": record["query"], "pos": ring[own : own + 1], "neg": ring[own + 1 : own + 1 + count]}
        for own, record in enumerate(records)
    ]


def main():
    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    parser = flags(__doc__, sample="retrieval.jsonl", model=model_name, steps=24, batch_size=4, learning_rate=1e-4)
    parser.add_argument("--group-size", type=int, default=4, help="a positive and its negatives")
    args = parser.parse_args()
    torch.manual_seed(0)
    pretrained = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=1).to(DEVICE)
    model, control = plait.compact(copy.deepcopy(pretrained)), plait.compact(pretrained)

    spec = plait.recipes.reranking(args.model, group_size=args.group_size, max_length=128)
    sides = split(args, spec, unpack=with_positives)
    seen, unseen = (with_negatives(records, args.group_size - 1) for records in sides)
    held_out = plait.Loader(plait.prepare(unseen, spec), batch_size=8, shuffle=False)

    def evaluate(when):
        ranks = rank_of_positive(model, held_out)
        print(f"{when}: mean reciprocal rank {(1 / ranks).mean():.3f} on {len(ranks)} queries")
        return ranks

    evaluate("before")
    train(model, loss_of, plait.prepare(seen, spec), args)
    ranks = evaluate("after")
    print("prediction: the first queries' positives rank", ranks[:10].tolist())

    train(control, loss_of, plait.prepare(shuffled(seen, "query", "question", "anchor"), spec), args, "control step")
    print_control("when trained on shuffled queries", 1 / ranks, 1 / rank_of_positive(control, held_out))


if __name__ == "__main__":
    main()
