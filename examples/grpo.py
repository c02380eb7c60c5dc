"""GRPO: teach a model to say at once which number comes next, from a reward that a regular expression checks."""

import argparse
import copy
import random
import re

import torch
from common import DEVICE, print_control
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait import ops

SPEC = plait.recipes.rollouts(values=["advantage"])
TEMPERATURE, NEW_TOKENS = 0.8, 8


def roll_out(model, tokenizer, numbers, samples):
    """Sample some replies for each number. A rollout keeps the very ids that the model saw and chose."""
    system = {"role": "system", "content": "Count."}
    chats = [[system, {"role": "user", "content": f"What comes after {number}?"}] for number in numbers]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_dict=True)
    prompts = {key: torch.tensor(prompts[key], device=DEVICE) for key in ("input_ids", "attention_mask")}
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0}
    rows = model.generate(**prompts, **sampling, max_new_tokens=NEW_TOKENS, num_return_sequences=samples)

    rollouts, rewards = [], []
    for row, reply in enumerate(rows[:, prompts["input_ids"].shape[1] :].tolist()):
        prompt = row // samples
        if tokenizer.eos_token_id in reply:  # what follows is padding
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        prompt_ids = prompts["input_ids"][prompt][prompts["attention_mask"][prompt] == 1]
        rollouts.append({"prompt_ids": prompt_ids, "completion_ids": reply})
        rewards.append(reward(numbers[prompt], tokenizer.decode(reply)))
    return rollouts, torch.tensor(rewards).view(len(numbers), samples)


def reward(number, reply):
    return float(re.findall(r"\d+", reply)[-1:] == [str(number + 1)])


def policy_terms(logits, labels, advantage):
    """For some labels at a time: the term of the loss, and the entropy to watch."""
    log_probs = (logits / TEMPERATURE).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return -advantage * log_probs.gather(-1, labels[:, None])[:, 0], entropy.detach()


def update(model, optimizer, rollouts, rewards):
    """Take one step on all the rollouts, in as many batches as the budget needs. Return the mean entropy."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    records = [each | {"advantage": value} for each, value in zip(rollouts, advantages.flatten().tolist(), strict=True)]
    mean_entropy = 0.0
    for batch in plait.micro_batches(records, SPEC, max_tokens=2048):
        batch = batch.to(DEVICE)
        terms, entropy = ops.at_labels(model, batch.main, policy_terms, advantage=batch["advantage"])
        (terms.sum() / batch.info.targets).backward()
        mean_entropy += entropy.sum().item() / batch.info.targets
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return mean_entropy


def train(model, tokenizer, numbers, args, *, shuffle_rewards):
    torch.manual_seed(0)
    rng, name = random.Random(0), "control step" if shuffle_rewards else "step"
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    for step in range(1, args.steps + 1):
        rollouts, rewards = roll_out(model, tokenizer, rng.sample(numbers, args.prompts), args.samples)
        if shuffle_rewards:
            rewards = rewards.gather(1, torch.rand(rewards.shape).argsort(1))
        entropy = update(model, optimizer, rollouts, rewards)
        print(f"{name} {step}: reward {rewards.mean():.3f}, entropy {entropy:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=10, help="updates")
    parser.add_argument("--prompts", type=int, default=4, help="in an update")
    parser.add_argument("--samples", type=int, default=8, help="replies to each prompt")
    parser.add_argument("--learning-rate", type=float, default=2e-5, help="AdamW's")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    pretrained = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    model, control = plait.compact(copy.deepcopy(pretrained)), plait.compact(pretrained)
    numbers = random.Random(0).sample(range(1, 99), 98)
    seen, unseen = numbers[24:], numbers[:24]

    def evaluate(model):
        torch.manual_seed(1)
        rollouts, rewards = roll_out(model, tokenizer, unseen, 2)
        return rewards.mean(1), tokenizer.decode(rollouts[0]["completion_ids"], skip_special_tokens=True)

    print(f"before: reward {evaluate(model)[0].mean():.3f} on {len(unseen)} numbers")
    train(model, tokenizer, seen, args, shuffle_rewards=False)
    right, reply = evaluate(model)
    print(f"after: reward {right.mean():.3f} on {len(unseen)} numbers")
    print(f"prediction: asked what comes after {unseen[0]}, it says {reply!r}")

    train(control, tokenizer, seen, args, shuffle_rewards=True)
    print_control("when trained on shuffled rewards", right, evaluate(control)[0])


if __name__ == "__main__":
    main()
