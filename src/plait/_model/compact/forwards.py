"""What a compacted model runs in place of `forward`. Stacks do the work, and heads tell them what they cannot see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch

from plait._model.anatomy import parameters_of, reads_padding
from plait._model.compact.calls import BOUNDS, Backbone, Unserved, cache_in, why_unserved
from plait._model.compact.counts import Alarm, CallCounts
from plait._model.compact.packs import is_marked_as_pack, leak_error, leaks, may_be_pack
from plait._model.compact.proof import Prover
from plait._model.compact.serving import Server
from plait._model.forwards import Forward, by_name, installed, lock_of, plain_forward

_COMPILED = "the whole model is compiled"


class _FromHead(NamedTuple):
    """What the models around a stack know of its call.

    Attributes:
        pack: The bounds of the head's pack, which many heads do not hand on.
        masks: The mask that the outermost head was given, if any. The stack may get others, which the model has made.
        is_handled: Whether a fusion has served the call, or has let it through.
    """

    unserved: str | None = None
    pack: Mapping[str, Any] = {}
    masks: Mapping[str, Any] | None = None
    is_handled: bool = False


_FROM_HEAD: ContextVar[_FromHead] = ContextVar("plait_from_head", default=_FromHead())  # noqa: B039


class StackForward(Forward):
    def __init__(self, stack: Any, alarm: Alarm, *, in_pair: bool) -> None:
        super().__init__(stack)
        self.server, self.prover = Server(stack, CallCounts(alarm)), Prover(in_pair=in_pair)
        self.server.try_at_once(Backbone.of(stack, stack), self.prover)

    def __call__(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            self.check_traced(stack, by_name(stack, args, kwargs))
            return _traced_call(stack, args, kwargs)
        from_head = _FROM_HEAD.get()
        if from_head.is_handled:
            return plain_forward(stack)(*args, **kwargs)
        backbone, arguments = Backbone.of(stack, stack), {**from_head.pack, **by_name(stack, args, kwargs)}
        with lock_of(stack):  # a proof in another thread switches dropout off
            try:
                return self.server.serve(backbone, self.prover, arguments, from_head.unserved)
            except Unserved as reason:
                if from_head.masks is not None:
                    arguments.pop("attention_mask", None)
                    arguments |= from_head.masks
                if self.server.let_through(backbone, self.prover, arguments, str(reason)):
                    kwargs = _without_default_cache(stack, args, kwargs)
            return backbone.forward(*args, **kwargs)

    def check_traced(self, stack: Any, arguments: Mapping[str, Any]) -> None:
        """The plan depends on the tokens, so a compiled or exported graph cannot hold it."""
        if is_marked_as_pack(arguments):
            backbone = Backbone.of(stack, stack)
            if "is_causal" in arguments or leaks(backbone, self.prover.latest, arguments, reads_values=False):
                raise leak_error(backbone, _COMPILED)
        if torch.is_grad_enabled() and stack.training:
            _warn_of_compiling(type(stack).__name__)


class HeadForward(Forward):
    """`stacks` are the names of those within the head."""

    def __init__(self, head: Any, stacks: list[str]) -> None:
        super().__init__(head)
        self._stacks = stacks

    def __call__(self, head: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(head, args, kwargs)
        if _is_traced():
            for name in self._stacks if is_marked_as_pack(arguments) else ():
                installed(head.get_submodule(name)).check_traced(head.get_submodule(name), arguments)
            return _traced_call(head, args, kwargs)
        news = self._told(head, arguments)
        if not news.unserved or may_be_pack(arguments):
            kwargs = _without_default_cache(head, args, kwargs)
        with _telling(news):
            return self._call(head, args, kwargs)

    def _call(self, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return plain_forward(head)(*args, **kwargs)

    def _told(self, head: Any, arguments: Mapping[str, Any]) -> _FromHead:
        outer = _FROM_HEAD.get()
        reason = outer.unserved or why_unserved(arguments, head.config)
        if not reason and reads_padding(head, arguments):
            reason = "the head reads outputs at padding"
        pack = {name: arguments[name] for name in BOUNDS if name in arguments} or outer.pack
        masks = outer.masks
        if masks is None and not head.config.is_encoder_decoder:
            masks = {name: value for name, value in arguments.items() if name == "attention_mask"}
        return _FromHead(reason, pack, masks)


class FusionForward(HeadForward):
    """Serves calls with only text, as the stack cannot: it gets embeddings, and often masks that are ready-made."""

    def __init__(self, fusion: Any) -> None:
        super().__init__(fusion, ["language_model"])
        self.prover = Prover()

    def _call(self, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from_head, stack = _FROM_HEAD.get(), head.language_model
        server, arguments = installed(stack).server, {**from_head.pack, **by_name(head, args, kwargs)}
        backbone = Backbone.of(head, stack)
        with lock_of(stack):
            with _telling(_FromHead(is_handled=True)):
                try:
                    return server.serve(backbone, self.prover, arguments, from_head.unserved)
                except Unserved as reason:
                    if server.survey.is_sharded and self.prover.latest.flat:  # one rank must not try the stack alone
                        if server.let_through(backbone, self.prover, arguments, str(reason)):
                            kwargs = kwargs | {"use_cache": bool(arguments.get("use_cache"))}
                        return backbone.forward(*args, **kwargs)
            return backbone.forward(*args, **kwargs)


class ExpanderForward(Forward):
    """For sentence-transformers' module around a stack. ColBERT reads its queries' outputs at masked places."""

    def __call__(self, module: Any, /, features: Mapping[str, Any], **kwargs: Any) -> Any:
        if _is_traced() or "query_expansion_positions" not in features:
            return plain_forward(module)(features, **kwargs)
        with _telling(_FromHead("an expanded query reads outputs at padding")):
            return plain_forward(module)(features, **kwargs)


@contextmanager
def _telling(news: _FromHead) -> Iterator[None]:
    token = _FROM_HEAD.set(news)
    try:
        yield
    finally:
        _FROM_HEAD.reset(token)


def _traced_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A trace cannot see whether positions start again, so any without a mask may be a pack's."""
    arguments = by_name(module, args, kwargs)
    if "position_ids" in arguments and "attention_mask" not in arguments:
        kwargs = _without_default_cache(module, args, kwargs)
    return plain_forward(module)(*args, **kwargs)


def _without_default_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The config's default would make one, and with a cache transformers no longer knows a pack by its positions."""
    may_say = "use_cache" in list(parameters_of(module))[len(args) :] and kwargs.get("use_cache") is None
    return kwargs | {"use_cache": False} if may_say and cache_in(by_name(module, args, kwargs)) is None else kwargs


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


@cache
def _alarm_for(name: str) -> Alarm:
    return Alarm()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_compiling(name: str) -> bool:
    """Runs while the model is traced, and is no part of its graph."""
    _alarm_for(name).ring(name, f"{_COMPILED}. Compile its layers instead")
    return True
