"""Computing each distinct token once. torch is imported only when a model is compacted.

A call passes through these modules:
    forwards    The new `forward` of each head and backbone.
    router      Sends a backbone's call down its route, or else to `fallback`, which lets it through unchanged.
    calls       Reads the call's arguments, from which `keywords` leaves out the tensors that the model ignores.
    settings    Notices when the model, or where it runs, has changed.
    routes      Then finds the exact route, on the small calls of `trial`. `flat_trial` finds how to run flat.
    flat        One route: the distinct tokens as one row. `attention` and `recurrent` run the layers that mix tokens.
    bucketed    The other route: a few length buckets.
    vision      With images: runs the tower once on each, and finds the `fusion` by which the flat route shares them.

Both routes use `positions` (how a model numbers tokens), `tokens` (to distinct tokens and back) and `selecting`.
`sharing` tells before any call whether prefixes will be shared.
"""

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
    from plait._model.compact.forwards import install

    if share is not None and not isinstance(share, bool):
        raise Error(f"share must be True, False or None, not {show(share)}.")
    install(model, share)
    return model


@dataclass(frozen=True, repr=False)
class Savings:
    """What `compact` has done for a model so far.

    Attributes:
        routes: "flat", "parts" or "none", for each backbone by its class and its name in the model.
        reasons: For each backbone that does not run flat, why.
        tokens: The tokens that the compacted calls were given, padding included.
        computed: How many of them were computed.
        unchanged: The number of calls that went through as they were, for each reason.
        images: The images, or tiles of images, that a vision tower's compacted calls were given.
        computed_images: How many of them were computed.
    """

    routes: Mapping[str, str]
    reasons: Mapping[str, str]
    tokens: int
    computed: int
    unchanged: Mapping[str, int]
    images: int = 0
    computed_images: int = 0

    def __repr__(self) -> str:
        wordings = {"flat": "runs flat", "parts": "runs in parts, since ", "none": "has no route so far, since "}
        lines = [f"{name} {wordings[route]}{self.reasons.get(name, '')}." for name, route in self.routes.items()]
        if self.tokens:
            share = f"{1 - self.computed / self.tokens:.0%}"
            lines.append(f"Computed {self.computed:,} of {self.tokens:,} tokens, which saved {share}.")
        if self.images:
            lines.append(f"The vision tower computed {self.computed_images:,} of {self.images:,} images or tiles.")
        for reason, count in self.unchanged.items():
            lines.append(f"{count:,} {'call' if count == 1 else 'calls'} went through unchanged: {reason}.")
        return "\n".join(lines)


def savings(model: Any) -> Savings:
    """Return the route that a compacted model takes, and how many tokens it has saved. Print the result."""
    from plait._model.compact.forwards import compacted_backbones

    backbones = compacted_backbones(model)
    if not backbones:
        raise Error("The model is not compacted. Call plait.compact(model) first.")
    routes, reasons = {}, {}
    for name, forward in backbones.items():
        found = forward.router.multimodal_routes or forward.finder.latest
        if found.flat:
            routes[name] = "flat"
        elif found.bucketed:
            routes[name], reasons[name] = "parts", found.why_not_flat
        else:
            routes[name], reasons[name] = "none", found.why_not_bucketed
    counts = [forward.router.counts for forward in backbones.values()]
    return Savings(
        routes=routes,
        reasons=reasons,
        tokens=sum(each.tokens for each in counts),
        computed=sum(each.computed for each in counts),
        unchanged=dict(sum((each.unchanged for each in counts), Counter[str]())),
        images=sum(each.images for each in counts),
        computed_images=sum(each.computed_images for each in counts),
    )
