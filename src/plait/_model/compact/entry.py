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
    except that its outputs at padding mean nothing and that it returns a cache only when asked for one. It is tried
    against the plain call on a few tokens, now and wherever it runs later, and refused if no route is exact.

    Args:
        model: A transformers model, or any torch module that holds some: PEFT's, DDP's or sentence-transformers'.
        share: Whether rows share equal tokens. By default they do unless dropout is active, since shared tokens share
            their dropout masks.
    """
    from plait._model.compact.installing import install

    if share is not None and not isinstance(share, bool):
        raise Error(f"share must be True, False or None, not {show(share)}.")
    install(model, share)
    return model


@dataclass(frozen=True, repr=False)
class Savings:
    """What `compact` has done for a model so far.

    Attributes:
        routes: "flat", "parts" or "none", for each backbone by its class and its name in the model.
        reasons: For each of those that does not run flat, why.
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
        wordings = {"flat": "runs flat", "parts": "runs in parts, since ", "none": "has no route so far, since "}
        lines = [f"{name} {wordings[route]}{self.reasons.get(name, '')}." for name, route in self.routes.items()]
        if self.tokens:
            share = f"{1 - self.computed / self.tokens:.0%}"
            lines.append(f"Computed {self.computed:,} of {self.tokens:,} tokens, which saved {share}.")
        for reason, count in self.unchanged.items():
            lines.append(f"{count:,} {'call' if count == 1 else 'calls'} went through unchanged: {reason}.")
        return "\n".join(lines)


def savings(model: Any) -> Savings:
    """Which route a compacted model takes, and how many tokens it has saved. Print it."""
    from plait._model.compact.installing import compacted_stacks

    stacks = compacted_stacks(model)
    if not stacks:
        raise Error("The model is not compacted. Call plait.compact(model) first.")
    routes, reasons = {}, {}
    for name, stack in stacks.items():
        found = stack.server.fusions_routes or stack.prover.latest
        routes[name] = "flat" if found.flat else "parts" if found.parts else "none"
        if not found.flat:
            reasons[name] = found.why_not_flat if found.parts else found.why_not_parts
    counts = [stack.server.counts for stack in stacks.values()]
    return Savings(
        routes=routes,
        reasons=reasons,
        tokens=sum(each.tokens for each in counts),
        computed=sum(each.computed for each in counts),
        unchanged=dict(sum((each.unchanged for each in counts), Counter[str]())),
    )
