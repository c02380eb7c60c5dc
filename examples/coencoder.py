"""CoEncoder: pool a context into as many vectors as the model sees fit, put them first, then answer questions."""

import torch
from common import DEVICE, context_of, flags, print_control, questions, shuffled, split, train
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import plait
from plait import ops

MOST_VECTORS_A_TOKEN = 0.25


class CoEncoder(torch.nn.Module):
    def __init__(self, encoder, lm):
        super().__init__()
        self.encoder, self.lm = encoder, lm.requires_grad_(False)
        self.gate = torch.nn.Linear(encoder.config.hidden_size, 1)
        self.project = torch.nn.Linear(encoder.config.hidden_size, lm.config.hidden_size)

    def pool(self, context):
        """The contexts' vectors, and each one's record. Tokens earn weights, and fill a vector until those reach 1."""
        text = context["text"]
        states = self.encoder(**text).last_hidden_state
        weights = MOST_VECTORS_A_TOKEN * self.gate(states).sigmoid()
        row, col = text["attention_mask"].nonzero(as_tuple=True)
        places = torch.stack([context["owner"][row], weights.cumsum(1)[row, col, 0].long()], 1)
        places, vector = places.unique(dim=0, return_inverse=True)
        pooled = states.new_zeros(len(places), states.shape[2]).index_add(0, vector, (weights * states)[row, col])
        return self.project(pooled), places[:, 0]

    def inputs(self, batch, padding_side="right"):
        """The language model's inputs. A record without a context gets no prefix."""
        vectors, records = self.pool(batch["context"])
        sizes = records.bincount(minlength=len(batch["context"]["sizes"]))
        embeddings = self.lm.get_input_embeddings()(batch["input_ids"])
        return ops.prepend(vectors, sizes, embeddings, batch.main, padding_side=padding_side)

    def forward(self, batch):
        """Each record's loss, summed over its answer."""
        return -ops.label_log_probs(self.lm, self.inputs(batch)).sum(1)


def loss_of(model, batch):
    return model(batch).sum() / (batch["labels"] != -100).sum()


def answer(model, tokenizer, batch):
    inputs = model.inputs(batch, padding_side="left")
    ids = model.lm.generate(**inputs, min_new_tokens=1, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def main():
    model_name = "distilbert/distilgpt2"
    parser = flags(__doc__, sample="context.jsonl", model=model_name, steps=40, batch_size=4, learning_rate=3e-4)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    parser.add_argument("--freeze-encoder", action="store_true", help="train only the new layers: for little data")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = CoEncoder(AutoModel.from_pretrained(args.encoder), AutoModelForCausalLM.from_pretrained(args.model))
    model.encoder.requires_grad_(not args.freeze_encoder)
    plait.compact(model.to(DEVICE).eval())

    spec = plait.recipes.context(tokenizer, context_tokenizer=args.encoder, context_max_length=512)
    seen, unseen = split(args, spec, by=context_of, unpack=questions)

    def losses_on(records):
        loader = plait.Loader(plait.prepare(records, spec), batch_size=16, shuffle=False)
        return plait.collect(loader, lambda batch: model(batch.to(DEVICE))).stack()

    def evaluate(when):
        losses = losses_on(unseen)
        print(f"{when}: loss of an answer {losses.nanmean():.2f} on {len(losses)} questions")
        return losses

    evaluate("before")
    train(model, loss_of, plait.prepare(seen, spec), args)
    losses = evaluate("after")

    prompts = plait.Loader(plait.prepare(unseen[:5], spec.for_inference()), batch_size=5, shuffle=False)
    answers = plait.collect(prompts, lambda batch: answer(model, tokenizer, batch.to(DEVICE)))
    print("prediction: the first answers are", list(answers))

    contexts = [context_of(record) for record in unseen]
    print_control("with shuffled contexts", losses, losses_on(shuffled(unseen, "context")), groups=contexts)


if __name__ == "__main__":
    main()
