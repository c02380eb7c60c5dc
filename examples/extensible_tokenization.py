"""Extensible Tokenization: squeeze a context into a frozen language model's placeholders, then answer questions."""

import torch
from common import DEVICE, context_of, flags, print_control, questions, shuffled, split, train
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import plait
from plait import ops


class Extensible(torch.nn.Module):
    def __init__(self, encoder, lm):
        super().__init__()
        self.encoder, self.lm = encoder, lm.requires_grad_(False)
        self.project = torch.nn.Linear(encoder.config.hidden_size, lm.config.hidden_size)

    def inputs(self, batch):
        """The language model's inputs, with the encoder's selected states written over the placeholders."""
        chunks, inputs = batch["chunks"], dict(batch.main)
        states = self.encoder(**chunks["text"]).last_hidden_state
        vectors = self.project(ops.gather_at(states, chunks["selected"]))
        embeddings = self.lm.get_input_embeddings()(inputs.pop("input_ids"))
        return inputs | {"inputs_embeds": ops.scatter_at(embeddings, batch["placeholders"], vectors)}

    def forward(self, batch):
        """Each record's loss, summed over its answer."""
        return -ops.label_log_probs(self.lm, self.inputs(batch)).sum(1)


def loss_of(model, batch):
    return model(batch).sum() / (batch["labels"] != -100).sum()


def answer(model, tokenizer, batch):
    inputs = model.inputs(batch)
    ids = model.lm.generate(
        inputs_embeds=inputs["inputs_embeds"],
        attention_mask=inputs["attention_mask"],
        min_new_tokens=1,
        max_new_tokens=12,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def main():
    model_name = "distilbert/distilgpt2"
    parser = flags(__doc__, sample="context.jsonl", model=model_name, steps=40, batch_size=4, learning_rate=3e-4)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    parser.add_argument("--freeze-encoder", action="store_true", help="train only the new layers: for little data")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Extensible(AutoModel.from_pretrained(args.encoder), AutoModelForCausalLM.from_pretrained(args.model))
    model.encoder.requires_grad_(not args.freeze_encoder)
    plait.compact(model.to(DEVICE).eval())

    def spec_with(ratio):
        return plait.recipes.compression(tokenizer, context_tokenizer=args.encoder, chunk_length=256, ratio=ratio)

    spec = spec_with(ratio=[1, 2, 4, 8])  # each record draws its own
    seen, unseen = split(args, spec, by=context_of, unpack=questions)
    fixed_ratio = spec_with(ratio=8)

    def losses_on(records):
        loader = plait.Loader(plait.prepare(records, fixed_ratio), batch_size=16, shuffle=False)
        return plait.collect(loader, lambda batch: model(batch.to(DEVICE))).stack()

    def evaluate(when):
        losses = losses_on(unseen)
        print(f"{when}: loss of an answer {losses.nanmean():.2f} on {len(losses)} questions")
        return losses

    evaluate("before")
    train(model, loss_of, plait.prepare(seen, spec), args)
    losses = evaluate("after")

    prompts = plait.Loader(plait.prepare(unseen[:5], fixed_ratio.for_inference()), batch_size=5, shuffle=False)
    answers = plait.collect(prompts, lambda batch: answer(model, tokenizer, batch.to(DEVICE)))
    print("prediction: the first answers are", list(answers))

    contexts = [context_of(record) for record in unseen]
    print_control("with shuffled contexts", losses, losses_on(shuffled(unseen, "context")), groups=contexts)


if __name__ == "__main__":
    main()
