"""BRIO: teach a summariser to score better candidates higher, then pick the best of held-out candidates."""

import copy

import torch
from common import DEVICE, flags, print_control, split, train
from transformers import AutoModelForSeq2SeqLM

import plait
from plait import ops

LENGTH_PENALTY, MARGIN = 2.0, 0.001


def candidate_scores(model, batch):
    """One score a candidate. Each source is encoded and projected once, and shared by its candidates."""
    source, owner, text = batch["source"], batch["candidates"]["owner"], batch["candidates"]["text"]
    states = model.get_encoder()(**source).last_hidden_state
    is_target = text["attention_mask"][:, 1:].bool()
    inputs = {
        "encoder_outputs": (ops.repeat_rows(states, owner),),
        "attention_mask": source["attention_mask"][owner],
        "decoder_input_ids": text["input_ids"][:, :-1],
        "decoder_attention_mask": is_target.long(),
        "labels": text["input_ids"][:, 1:].where(is_target, -100),
    }
    return ops.label_log_probs(model, inputs).sum(1) / is_target.sum(1) ** LENGTH_PENALTY


def ranking_loss(scores, candidates):
    scores, real = ops.regroup(scores, candidates)
    scores, real = scores[:, 1:], real[:, 1:]  # the reference comes first, then the candidates from best to worst
    loss = scores[:, :0].sum()
    for gap in range(1, scores.shape[1]):
        violations = (scores[:, gap:] - scores[:, :-gap] + MARGIN * gap).relu()
        loss = loss + violations[real[:, gap:]].mean()
    return loss


def loss_of(model, batch):
    return ranking_loss(candidate_scores(model, batch), batch["candidates"])


def shuffled_loss_of(model, batch):
    """The control's loss, which takes each record's candidates in a random order. The reference stays first."""
    candidates, scores = batch["candidates"], candidate_scores(model, batch)
    order = (candidates["owner"] + candidates["role"] * torch.rand_like(scores)).argsort(stable=True)
    return ranking_loss(scores[order], candidates)


def judge(model, batch):
    """For each record: the candidate that the model picks, and the share of pairs that it orders as the data does."""
    candidates = batch["candidates"]
    is_candidate = candidates["role"] == 1  # role 0 is the reference, which a record to predict may lack
    scores, _ = ops.regroup(candidate_scores(model, batch).where(is_candidate, -torch.inf), candidates, fill=-torch.inf)
    has_reference = candidates["owner"][~is_candidate].bincount(minlength=len(scores))
    truth, _ = ops.regroup(candidates["score"].where(candidates["score_mask"], torch.nan), candidates, fill=torch.nan)
    better = truth[:, :, None] > truth[:, None]
    agreed = better & (scores[:, :, None] > scores[:, None])
    return scores.argmax(1) - has_reference, agreed.sum((1, 2)) / better.sum((1, 2))


def main():
    parser = flags(
        __doc__, sample="ranking.jsonl", model="google-t5/t5-small", steps=24, batch_size=2, learning_rate=3e-4
    )
    parser.add_argument("--score", default="score", help="the candidates' score, such as scores.relevance")
    parser.add_argument("--source-length", type=int, default=256, help="the source's limit in tokens")
    args = parser.parse_args()
    torch.manual_seed(0)
    pretrained = AutoModelForSeq2SeqLM.from_pretrained(args.model).to(DEVICE)
    model, control = plait.compact(copy.deepcopy(pretrained)), plait.compact(pretrained)

    spec = plait.recipes.ranking(args.model, score=args.score, source_max_length=args.source_length)
    seen, unseen = split(args, spec)
    data = plait.prepare(seen, spec)
    held_out = plait.Loader(plait.prepare(unseen, spec.for_inference()), batch_size=2, shuffle=False)

    def judge_all(model):
        return plait.collect(held_out, lambda batch: judge(model, batch.to(DEVICE))).stack()

    def evaluate(when):
        picked, agreement = judge_all(model)
        print(f"{when}: pairs in the right order {agreement.nanmean():.3f} on {len(picked)} articles")
        return picked, agreement

    evaluate("before")
    train(model, loss_of, data, args)
    picked, agreement = evaluate("after")
    print("prediction: the first articles' best candidates are numbers", picked[:10].tolist())

    train(control, shuffled_loss_of, data, args, "control step")
    print_control("when trained on shuffled ranks", agreement, judge_all(control)[1])


if __name__ == "__main__":
    main()
