"""What a compacted model runs instead of `forward`. Backbones do the work, and heads add what only they see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from plait._core.errors import Error
from plait._model.anatomy import (
    backbones_of,
    is_stock,
    is_within,
    multimodal_backbones_of,
    parameters_of,
    towers_of,
    transformers_models,
)
from plait._model.compact.calls import Backbone, Unsupported, cache_in, why_unsupported
from plait._model.compact.fallback import NoSavingWarner, leak_error, leaks
from plait._model.compact.router import Router
from plait._model.compact.routes import RouteFinder
from plait._model.compact.settings import ModuleScan
from plait._model.compact.vision.fused_calls import for_pack_with_images
from plait._model.compact.vision.identities import CellSources
from plait._model.compact.vision.towers import TowerForward
from plait._model.forwards import (
    Forward,
    installed,
    intercepting,
    is_traced,
    lock_of,
    named_arguments,
    plain_forward,
    scoped,
)
from plait._model.images import (
    has_images,
    require_packable_images,
)
from plait._model.packs import BOUNDS, has_bounds, is_pack, is_unmasked_pack
from plait._model.padding import reads_padding
from plait._model.ranks import gathers_weights

_COMPILED = "the whole model is compiled"


def install(model: Any, share: bool | None) -> None:
    """Give the model's backbones and heads their `Forward`. Change nothing unless every backbone has a route."""
    backbones = backbones_of(model) if isinstance(model, Module) else {}
    if not backbones:
        raise Error(f"compact needs a transformers model that reads tokens, and {type(model).__name__} holds none.")
    forwards: dict[Module, Forward] = {}
    in_encoder_decoder: set[str] = set()
    for name, head in transformers_models(model).items():
        if inner := [each for each in backbones if is_within(each, name)]:
            forwards[head] = HeadForward(head, [each.removeprefix(name).lstrip(".") for each in inner])
            if head.config.is_encoder_decoder:
                in_encoder_decoder.update(inner)
    for name, module in multimodal_backbones_of(model).items():
        forwards[module] = MultimodalForward(module, name.rpartition(".")[2])
    for module in model.modules():
        if "query_expansion" in dir(module):
            forwards[module] = QueryExpansionForward(module)
    warner = NoSavingWarner()
    for name, module in backbones.items():
        if not installed(module):
            forwards[module] = BackboneForward(module, warner, in_encoder_decoder=name in in_encoder_decoder)
    for name, module in multimodal_backbones_of(model).items():
        router = (installed(backbones[name]) or forwards[backbones[name]]).router  # type: ignore[union-attr]
        forwards.update((tower, TowerForward(tower, router)) for tower in towers_of(module))
    for module, forward in forwards.items():
        if not installed(module):
            forward.install(module)
    for compacted in compacted_backbones(model).values():
        compacted.router.share = share


def compacted_backbones(model: Any) -> dict[str, BackboneForward]:
    """Return the `Forward` of each compacted backbone, under a title such as "LlamaModel at model"."""
    backbones = backbones_of(model) if isinstance(model, Module) else {}
    return {
        type(module).__name__ + (f" at {name}" if name else ""): installed(module)
        for name, module in backbones.items()
        if installed(module)
    }


class _HeadContext(NamedTuple):
    """What the models around a backbone know of its call.

    Attributes:
        unsupported: Why the call must go through unchanged, if it must.
        bounds: Those of the head's pack, which many heads do not hand on.
        masks: The mask that the outermost head was given, if any. The backbone may get masks that the model has made.
        is_handled: Whether a multimodal backbone has already compacted the call, or let it through.
        sources: What a multimodal backbone makes the embeddings from, if images are among that.
    """

    unsupported: str | None = None
    bounds: Mapping[str, Any] = {}
    masks: Mapping[str, Any] | None = None
    is_handled: bool = False
    sources: CellSources | None = None


_HEAD_CONTEXT: ContextVar[_HeadContext] = ContextVar("plait_head_context", default=_HeadContext())  # noqa: B039
_HANDLED = _HeadContext(is_handled=True)


class BackboneForward(Forward):
    """Runs a text backbone's call on a route if it can, and else unchanged."""

    def __init__(self, module: Any, warner: NoSavingWarner, *, in_encoder_decoder: bool) -> None:
        super().__init__(module)
        self.router = Router(module, warner)
        self.finder = RouteFinder(in_encoder_decoder=in_encoder_decoder)
        self.router.require_route(Backbone.of(module, module), self.finder)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            self.check_traced(module, named_arguments(module, args, kwargs))
            return _traced_call(module, args, kwargs)
        context = _HEAD_CONTEXT.get()
        if context.is_handled:
            return plain_forward(module)(*args, **kwargs)
        backbone = Backbone.of(module, module)
        arguments = {**context.bounds, **named_arguments(module, args, kwargs)}
        with lock_of(module):  # a trial in another thread switches dropout off
            try:
                return self.router.run(backbone, self.finder, arguments, context.unsupported, context.sources)
            except Unsupported as error:
                reason = str(error)
            if context.masks is not None:
                arguments.pop("attention_mask", None)
                arguments |= context.masks
            self.router.allow_unchanged(backbone, self.finder, arguments, reason)
            if is_unmasked_pack(arguments):
                kwargs = _without_default_cache(module, args, kwargs)
            return backbone.forward(*args, **kwargs)

    def check_traced(self, module: Any, arguments: Mapping[str, Any]) -> None:
        """Check a call that goes through unchanged since it is traced: a route depends on the tokens' values."""
        if _is_traced_pack(arguments):
            backbone = Backbone.of(module, module)
            if "is_causal" in arguments or leaks(backbone, self.finder.latest, arguments, reads_values=False):
                raise leak_error(backbone, _COMPILED)
        if torch.is_grad_enabled() and module.training:
            _warn_of_compiling(type(module).__name__)


class HeadForward(Forward):
    """Runs a head as it is, with a `_HeadContext` for the backbones in it, which have these names."""

    def __init__(self, head: Any, backbone_names: list[str]) -> None:
        super().__init__(head)
        self._backbone_names = backbone_names

    def __call__(self, head: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(head, args, kwargs)
        if has_images(arguments) and is_stock(head) and (has_bounds(arguments) if is_traced() else is_pack(arguments)):
            require_packable_images(head, arguments)
        if is_traced():
            if _is_traced_pack(arguments):
                for name in self._backbone_names:
                    module = head.get_submodule(name)
                    installed(module).check_traced(module, arguments)
            return _traced_call(head, args, kwargs)
        context = _context_within(head, arguments)
        if not context.unsupported or is_unmasked_pack(arguments):
            kwargs = _without_default_cache(head, args, kwargs)
        with scoped(_HEAD_CONTEXT, context):
            return self._call(head, args, kwargs)

    def _call(self, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return plain_forward(head)(*args, **kwargs)


def _context_within(head: Any, arguments: Mapping[str, Any]) -> _HeadContext:
    """Add what this head's call shows to what the heads around it have found."""
    outer = _HEAD_CONTEXT.get()
    reason = outer.unsupported or why_unsupported(arguments, head.config)
    if not reason and reads_padding(head, arguments):
        reason = "the head reads outputs at padding"
    bounds = {name: arguments[name] for name in BOUNDS if name in arguments} or outer.bounds
    masks = outer.masks
    if masks is None and not head.config.is_encoder_decoder:
        masks = {name: value for name, value in arguments.items() if name == "attention_mask"}
    return _HeadContext(reason, bounds, masks)


class MultimodalForward(HeadForward):
    """Compacts calls with only text itself. With images, it tells its text backbone what the embeddings are made of."""

    def __init__(self, module: Any, backbone_name: str) -> None:
        super().__init__(module, [backbone_name])
        self.finder = RouteFinder()
        self._scan = ModuleScan(module)

    def _call(self, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = _HEAD_CONTEXT.get()
        backbone = Backbone.of(head, head.get_submodule(self._backbone_names[0]))
        router = installed(backbone.text_model).router
        arguments = {**context.bounds, **named_arguments(head, args, kwargs)}
        with lock_of(backbone.text_model):
            try:
                with scoped(_HEAD_CONTEXT, _HANDLED):
                    return router.run(backbone, self.finder, arguments, context.unsupported)
            except Unsupported as error:
                reason = str(error)
            if has_images(arguments) and is_pack(arguments):
                changes, bounds = for_pack_with_images(head, arguments)
                args, kwargs = (), named_arguments(head, args, kwargs) | changes
                arguments = bounds | arguments | changes
                masks = {name: value for name, value in arguments.items() if name == "attention_mask"}
                context = context._replace(bounds={**bounds, **context.bounds}, masks=masks)
            # One rank must not try a sharded text backbone out alone. If a tower is sharded, all ranks have images.
            is_in_step = has_images(arguments) and any(map(gathers_weights, towers_of(head)))
            if is_in_step or not router.scan.is_sharded:
                with self._watching_images(head, arguments, context, share=router.share):
                    return backbone.forward(*args, **kwargs)  # the text backbone may still compact its own call
            if not self.finder.latest.flat:  # so it is called on all ranks
                with scoped(_HEAD_CONTEXT, context):
                    return backbone.forward(*args, **kwargs)
            with scoped(_HEAD_CONTEXT, _HANDLED):
                router.allow_unchanged(backbone, self.finder, arguments, reason)
                if is_unmasked_pack(arguments):
                    kwargs = kwargs | {"use_cache": bool(arguments.get("use_cache"))}
                return backbone.forward(*args, **kwargs)

    @contextmanager
    def _watching_images(
        self, head: Any, arguments: Mapping[str, Any], context: _HeadContext, *, share: bool | None
    ) -> Iterator[None]:
        """Set the text backbone's context, with the sources of its embeddings if the call has images."""
        with ExitStack() as contexts:
            if has_images(arguments) and "input_ids" in arguments and hasattr(head, "get_image_features"):
                self._scan = self._scan.updated(head)
                sources = CellSources(head, arguments, shares_images=share or not self._scan.has_active_dropout())
                contexts.enter_context(intercepting([head], sources.note_features, "get_image_features"))
                context = context._replace(sources=sources)
            contexts.enter_context(scoped(_HEAD_CONTEXT, context))
            yield


class QueryExpansionForward(Forward):
    """For sentence-transformers' module around a backbone. ColBERT reads its queries' outputs at masked positions."""

    def __call__(self, module: Any, /, features: Mapping[str, Any], **kwargs: Any) -> Any:
        if is_traced() or "query_expansion_positions" not in features:
            return plain_forward(module)(features, **kwargs)
        with scoped(_HEAD_CONTEXT, _HeadContext("an expanded query reads outputs at padding")):
            return plain_forward(module)(features, **kwargs)


def _without_default_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add `use_cache=False` unless the caller chose. With a cache, transformers knows no pack by its positions."""
    is_open = "use_cache" in list(parameters_of(module))[len(args) :] and kwargs.get("use_cache") is None
    if is_open and cache_in(named_arguments(module, args, kwargs)) is None:
        return kwargs | {"use_cache": False}
    return kwargs


def _is_traced_pack(arguments: Mapping[str, Any]) -> bool:
    """Do what `is_unmasked_pack` does, as far as a trace can, which reads no tensor's values."""
    return "attention_mask" not in arguments and has_bounds(arguments)


def _traced_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = named_arguments(module, args, kwargs)
    if "position_ids" in arguments and "attention_mask" not in arguments:  # they may start again, as a pack's do
        kwargs = _without_default_cache(module, args, kwargs)
    return plain_forward(module)(*args, **kwargs)


@cache
def _warner_for(name: str) -> NoSavingWarner:
    return NoSavingWarner()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_compiling(name: str) -> bool:
    """Warn once for each class of model. This runs while the model is traced, and stays out of its graph."""
    _warner_for(name).warn(name, f"{_COMPILED}. Compile its layers instead")
    return True
