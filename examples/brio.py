"""BRIO: teach a summariser to score better candidates higher, then pick the best of held-out candidates."""

import torch
from common import DEVICE, flags, split, train
from transformers import AutoModelForSeq2SeqLM

import plait
from plait import ops

LENGTH_PENALTY, MARGIN = 2.0, 0.001


def candidate_scores(model, batch, parts=None):
    """One score a candidate. Each source is encoded once, and shared by its candidates."""
    source, candidates = batch["source"], batch["candidates"]
    states = ops.apply(lambda **part: model.get_encoder()(**part).last_hidden_state, source, parts=parts)

    def score(owner, **part):
        output = model(
            encoder_outputs=(states[owner],),
            attention_mask=source["attention_mask"][owner],
            decoder_input_ids=part["input_ids"],
            decoder_attention_mask=part["attention_mask"],
            use_cache=False,
        )
        return ops.sequence_scores(output.logits, part, length_penalty=LENGTH_PENALTY)

    return ops.apply(score, candidates["text"], per_row={"owner": candidates["owner"]}, parts=parts)


def loss_of(model, batch, parts=None):
    scores, real = ops.regroup(candidate_scores(model, batch, parts), batch["candidates"])
    scores, real = scores[:, 1:], real[:, 1:]  # the reference comes first, then the candidates from best to worst
    loss = scores[:, :0].sum()
    for gap in range(1, scores.shape[1]):
        violations = (scores[:, gap:] - scores[:, :-gap] + MARGIN * gap).relu()
        loss = loss + violations[real[:, gap:]].mean()
    return loss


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
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).to(DEVICE)

    spec = plait.recipes.ranking(args.model, score=args.score, source_max_length=args.source_length)
    seen, unseen = split(args)
    held_out = plait.Loader(plait.prepare(unseen, spec.for_inference()), batch_size=2, shuffle=False)

    def evaluate(when):
        picked, agreement = plait.collect(held_out, lambda batch: judge(model, batch.to(DEVICE))).stack()
        print(f"{when}: pairs in the right order {agreement.nanmean():.3f} on {len(picked)} articles")
        return picked

    evaluate("before")
    train(model, loss_of, plait.prepare(seen, spec), args)
    print("prediction: the first articles' best candidates are numbers", evaluate("after")[:10].tolist())


if __name__ == "__main__":
    main()
