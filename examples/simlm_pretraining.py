"""SimLM's pre-training: a shallow decoder restores a heavily masked passage from the encoder's one vector for it."""

import torch
from common import DEVICE, flags, print_control, split, train
from transformers import AutoModelForMaskedLM

import plait
from plait import Masking, Spec, Text, ops

RATES = {"encoder": 0.3, "decoder": 0.5}


class Bottleneck(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.encoder = AutoModelForMaskedLM.from_pretrained(name)
        self.decoder = AutoModelForMaskedLM.from_pretrained(name, num_hidden_layers=2)
        for model in (self.encoder, self.decoder):
            model.get_input_embeddings().requires_grad_(False)  # a short run would only wear them down

    def encode(self, stream):
        """The encoder's own loss, and each passage's vector."""
        outputs = self.encoder(**stream, output_hidden_states=True)
        return outputs.loss, outputs.hidden_states[-1][:, :1]

    def decode(self, stream, vectors):
        """Each passage's loss for a masked token. Its vector takes the place of the first token."""
        inputs = dict(stream)
        embeddings = self.decoder.get_input_embeddings()(inputs.pop("input_ids"))
        inputs["inputs_embeds"] = torch.cat([vectors, embeddings[:, 1:]], 1)
        return -ops.label_log_probs(self.decoder, inputs).sum(1) / (stream["labels"] != -100).sum(1).clamp(min=1)


def loss_of(model, batch):
    loss, vectors = model.encode(batch["encoder"])
    return loss + model.decode(batch["decoder"], vectors).mean()


def judge(model, batch):
    """For each passage: the decoder's loss with its own vector, and with that of its neighbour in the batch."""
    _, vectors = model.encode(batch["encoder"])
    return model.decode(batch["decoder"], vectors), model.decode(batch["decoder"], vectors.roll(1, 0))


def passages(record):
    """A record for each passage of Natural Questions, or for a context. Other records pass through."""
    return [{"text": each["text"]} for each in record.get("ctxs", [])] or [{"text": record.get("context"), **record}]


def main():
    model_name = "distilbert/distilbert-base-uncased"
    parser = flags(__doc__, sample="context.jsonl", model=model_name, steps=24, batch_size=8, learning_rate=1e-4)
    parser.add_argument("--length", type=int, default=48, help="a passage's limit in tokens")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Bottleneck(args.model).to(DEVICE).eval()

    # The masks are nested: the decoder must restore all that the encoder could not see, and more.
    spec = Spec(
        {
            name: Text("{text}", args.model, max_length=args.length, masking=Masking(rate))
            for name, rate in RATES.items()
        }
    )
    seen, unseen = split(args, spec, by=lambda record: record["text"], unpack=passages)
    held_out = plait.Loader(plait.prepare(unseen, spec), batch_size=16, shuffle=False)

    def evaluate(when):
        held_out.set_epoch(0)  # the same masks each time
        own, others = plait.collect(held_out, lambda batch: judge(model, batch.to(DEVICE))).stack()
        print(f"{when}: the decoder's loss {own.mean():.3f} on {len(own)} passages")
        return own, others

    evaluate("before")
    train(model, loss_of, plait.prepare(seen, spec), args)
    own, others = evaluate("after")
    print("prediction: the passages restored best are numbers", own.argsort()[:5].tolist())
    print_control("with another passage's vector", own, others)


if __name__ == "__main__":
    main()
