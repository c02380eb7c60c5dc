"""`compact`, and the account of what it saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from plait._core.errors import Error, show

Model = TypeVar("Model")


def compact(model: Model, *, share: bool | None = None) -> Model:
    """Make a transformers model compute no padding, and each token that rows share only once.

        model = plait.compact(AutoModelForCausalLM.from_pretrained(name))
        model(**batch).loss.backward()

    The model is changed in place and returned. It takes the same batches, and gives the same outputs and gradients,
    except that its outputs at padding mean nothing and that it returns a cache only when asked for one. It is first
    tried against the plain call on a few tokens, and refused if no route is exact.

    Args:
        model: A transformers model, or any torch module that holds some: PEFT's, DDP's or sentence-transformers'.
        share: Whether rows share equal tokens. By default they do unless dropout is active, since shared tokens share
            their dropout masks.
    """
    from plait._compact.installing import install

    if share is not None and not isinstance(share, bool):
        raise Error(f"share must be True, False or None, not {show(share)}.")
    install(model, share)
    return model


@dataclass(frozen=True, repr=False)
class Savings:
    """What `compact` has done for a model so far.

    Attributes:
        routes: "flat" or "parts", for each backbone by its class and its name in the model.
        reasons: For each of those that takes parts, why it cannot run flat.
        tokens: The tokens that the served calls were given, padding included.
        computed: How many of them were computed.
        unchanged: The number of calls that went through as they were, for each reason.
    """

    routes: Mapping[str, str]
    reasons: Mapping[str, str]
    tokens: int
    computed: int
    unchanged: Mapping[str, int]

    def __repr__(self) -> str:
        lines = [
            f"{name} runs in parts, since {self.reasons[name]}." if name in self.reasons else f"{name} runs flat."
            for name in self.routes
        ]
        if self.tokens:
            share = f"{1 - self.computed / self.tokens:.0%}"
            lines.append(f"Computed {self.computed:,} of {self.tokens:,} tokens, which saved {share}.")
        for reason, count in self.unchanged.items():
            lines.append(f"{count:,} {'call' if count == 1 else 'calls'} went through unchanged: {reason}.")
        return "\n".join(lines)


def savings(model: Any) -> Savings:
    """Which route a compacted model takes, and how many tokens it has saved. Print it."""
    from plait._compact.installing import compacted_stacks

    stacks = compacted_stacks(model)
    if not stacks:
        raise Error("The model is not compacted. Call plait.compact(model) first.")
    reasons = {name: stack.routes.why_not_flat for name, stack in stacks.items() if not stack.routes.flat}
    return Savings(
        routes={name: "parts" if name in reasons else "flat" for name in stacks},
        reasons=reasons,
        tokens=sum(stack.tokens for stack in stacks.values()),
        computed=sum(stack.computed for stack in stacks.values()),
        unchanged=dict(sum((stack.unchanged for stack in stacks.values()), Counter[str]())),
    )
