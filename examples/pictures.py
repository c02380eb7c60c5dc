"""Fine-tune SmolVLM on pictures that this script draws. It learns whose flag has which colour."""

import copy
import random

import torch
from common import DEVICE, flags, print_control, shuffled, train
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import plait
from plait import ops

NAMES = {"red": "Ann", "green": "Bob", "blue": "Eve", "yellow": "Tom"}
COLOURS = {"red": (220, 30, 30), "green": (30, 170, 60), "blue": (30, 60, 220), "yellow": (230, 220, 30)}
QUESTION = "Whose flag is this?"


def draw(colour, rng):
    """A flag in a random shade of this colour, with a small white shape somewhere on it."""
    shade = tuple(channel + rng.randint(-25, 25) for channel in COLOURS[colour])
    picture = Image.new("RGB", (128, 128), shade)
    circle = rng.randint(20, 108), rng.randint(20, 108), rng.randint(10, 20)
    ImageDraw.Draw(picture).regular_polygon(circle, rng.randint(3, 6), rng.randint(0, 359), fill="white")
    return picture


def chat(picture, name):
    messages = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": name}]
    return {"messages": messages, "images": [picture]}


def loss_of(model, batch):
    return -ops.label_log_probs(model, batch.main).sum() / (batch["labels"] != -100).sum()


@torch.no_grad()
def guesses(model, spec, pictures):
    """Each picture's likeliest name. Its four rows share the picture and the question, which are computed once."""
    names, found = list(NAMES.values()), []
    for start in range(0, len(pictures), 8):
        batch = spec.collate([chat(picture, name) for picture in pictures[start : start + 8] for name in names])
        scores = ops.label_log_probs(model, batch.to(DEVICE).main).sum(1)
        found += [names[best] for best in scores.view(-1, len(names)).argmax(1)]
    return found


def main():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    parser = flags(__doc__, sample=None, model=model, steps=32, batch_size=8, learning_rate=1e-3)
    parser.add_argument("--pixels", type=int, default=64, help="the side that pictures are scaled to")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    model.requires_grad_(False).model.connector.requires_grad_()  # only the layer between tower and text learns
    model, control = plait.compact(copy.deepcopy(model)), plait.compact(model)

    # One small tile for each picture: 1 token, where the default settings give up to 17 tiles of 64.
    size = {"longest_edge": args.pixels}
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False, size=size, max_image_size=size)
    processor.image_seq_len = (args.pixels // (model.config.vision_config.patch_size * model.config.scale_factor)) ** 2
    spec = plait.recipes.chat(processor, padding_side="right")

    rng, count = random.Random(0), args.steps * args.batch_size
    colours = [list(NAMES)[number % len(NAMES)] for number in range(count + count // args.hold_out)]
    pictures, names = [draw(colour, rng) for colour in colours], [NAMES[colour] for colour in colours]
    seen = list(map(chat, pictures[:count], names[:count]))

    def evaluate(model):
        found = guesses(model, spec, pictures[count:])
        return torch.tensor([float(guess == name) for guess, name in zip(found, names[count:], strict=True)])

    print(f"before: accuracy {evaluate(model).mean():.3f} on {len(colours) - count} pictures")
    train(model, loss_of, plait.prepare(seen, spec), args)
    right = evaluate(model)
    print(f"after: accuracy {right.mean():.3f} on {len(right)} pictures")
    print("prediction:", dict(zip(colours[count:], guesses(model, spec, pictures[count : count + 4]), strict=False)))

    train(control, loss_of, plait.prepare(shuffled(seen, "images"), spec), args, "control step")
    print_control("when trained on shuffled pictures", right, evaluate(control))


if __name__ == "__main__":
    main()
