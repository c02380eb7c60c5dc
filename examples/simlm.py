"""SimLM: train a retriever on a teacher's scores and in-batch negatives, then rank held-out passages."""

import copy

import torch
from common import DEVICE, flags, print_control, shuffled, split, train, with_positives
from torch.nn import functional as F
from transformers import AutoModel

import plait
from plait import ops

TEMPERATURE, CONTRASTIVE_WEIGHT = 0.02, 0.2


def embed(model, stream):
    return F.normalize(ops.pool(model(**stream).last_hidden_state, stream, by="first"), dim=-1)


def loss_of(model, batch):
    passages = batch["passages"]
    queries, vectors = embed(model, batch["query"]), embed(model, passages["text"])

    scores = queries @ ops.gather_ranks(vectors).T / TEMPERATURE
    positives, false_negatives = ops.in_batch_targets(passages, all_ranks=True)
    contrastive = F.cross_entropy(scores.masked_fill(false_negatives, -torch.inf), positives)

    def over_own_passages(scores):  # those that the teacher did not score get no probability
        return ops.regroup(scores.where(passages["score_mask"], -1e4), passages, fill=-1e4)[0].log_softmax(1)

    student = over_own_passages((queries[passages["owner"]] * vectors).sum(1) / TEMPERATURE)
    distillation = F.kl_div(student, over_own_passages(passages["score"]), reduction="batchmean", log_target=True)
    return distillation + CONTRASTIVE_WEIGHT * contrastive


def rank_of_positive(model, loader):
    """Where each query's best positive ranks among the passages of all queries, from 1."""

    def of_passages(batch):
        passages = batch.to(DEVICE)["passages"]
        return embed(model, passages["text"]), passages["role"] == 0

    vectors, is_positive = zip(*plait.collect(loader, of_passages, group="passages"), strict=True)
    queries = plait.collect(loader, lambda batch: embed(model, batch.to(DEVICE)["query"])).stack()
    scores = queries @ torch.cat(vectors).T
    best = scores.where(torch.block_diag(*is_positive), -torch.inf).amax(1, keepdim=True)
    return 1 + (scores > best).sum(1)


def main():
    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    parser = flags(__doc__, sample="retrieval.jsonl", model=model_name, steps=24, batch_size=4, learning_rate=2e-5)
    args = parser.parse_args()
    torch.manual_seed(0)
    pretrained = AutoModel.from_pretrained(args.model).to(DEVICE)
    model, control = plait.compact(copy.deepcopy(pretrained)), plait.compact(pretrained)

    spec = plait.recipes.retrieval(args.model, group_size=8)
    seen, unseen = split(args, spec, unpack=with_positives)
    held_out = plait.Loader(plait.prepare(unseen, spec.for_inference()), batch_size=4, shuffle=False)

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
