"""What a compacted model runs in place of `forward`. Stacks do the work, and heads tell them what they cannot see."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from plait._compact.calls import BOUNDS, Call, Unserved, read_call, why_unserved
from plait._compact.flat import run_flat
from plait._compact.parts import run_in_parts
from plait._compact.proof import prove, proves_hidden_states
from plait._compact.survey import Survey
from plait._core.errors import Error
from plait._models.anatomy import parameters_of, reads_padding
from plait._models.forwards import Forward, lock_of


class _FromHead(NamedTuple):
    unserved: str | None = None
    pack: Mapping[str, Any] = {}  # its bounds, which many heads do not hand on


_FROM_HEAD: ContextVar[_FromHead | None] = ContextVar("plait_from_head", default=None)


class HeadForward(Forward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return self.plain(*args, **kwargs)
        arguments = self.by_name(args, kwargs)
        outer = _FROM_HEAD.get() or _FromHead()
        reason = outer.unserved or why_unserved(arguments, self.module.config)
        if not reason and reads_padding(self.module, arguments):
            reason = "the head reads outputs at padding"
        by_keyword = list(parameters_of(self.module))[len(args) :]
        if not reason and "use_cache" in by_keyword:
            kwargs["use_cache"] = False  # or the head would put in the config's default
        token = _FROM_HEAD.set(
            _FromHead(reason, {name: arguments[name] for name in BOUNDS if name in arguments} or outer.pack)
        )
        try:
            return self.plain(*args, **kwargs)
        finally:
            _FROM_HEAD.reset(token)


class ExpanderForward(Forward):
    """For sentence-transformers' module around a stack. ColBERT reads its queries' outputs at masked places."""

    def __call__(self, features: Mapping[str, Any], **kwargs: Any) -> Any:
        if _is_traced() or "query_expansion_positions" not in features:
            return self.plain(features, **kwargs)
        token = _FROM_HEAD.set(_FromHead("an expanded query reads outputs at padding"))
        try:
            return self.plain(features, **kwargs)
        finally:
            _FROM_HEAD.reset(token)


class StackForward(Forward):
    """`in_pair`, the stack is an encoder-decoder's encoder or its decoder."""

    def __init__(self, module: Any, *, in_pair: bool) -> None:
        super().__init__(module)
        self.share: bool | None = None
        self.tokens = self.computed = 0
        self.unchanged: Counter[str] = Counter()
        self._in_pair, self._survey = in_pair, Survey(module)
        self._serves_hidden_states: bool | None = None
        if self._survey.is_sharded:
            raise Error(f"{type(module).__name__} is sharded, so one rank cannot try it out. Compact it before that.")
        self.routes = prove(self.module, self.plain, in_pair=in_pair)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            self._refuse_leak(kwargs, "the call is compiled")
            return self.plain(*args, **kwargs)
        from_head = _FROM_HEAD.get() or _FromHead()
        arguments = {**from_head.pack, **self.by_name(args, kwargs)}
        with lock_of(self.module):
            try:
                return self._serve(arguments, from_head.unserved)
            except Unserved as reason:
                self._refuse_leak(arguments, str(reason))
                self.unchanged[str(reason)] += 1
            return self.plain(*args, **kwargs)

    def _refuse_leak(self, arguments: Mapping[str, Any], reason: str) -> None:
        """Whoever packs for a compacted model counts on it to keep the sequences apart."""
        is_pack = arguments.get("attention_mask") is None and any(arguments.get(name) is not None for name in BOUNDS)
        if is_pack and not (self.routes.splits_by_position or "flash" in str(self.module.config._attn_implementation)):
            raise Error(
                f"{type(self.module).__name__} gets this pack unchanged, since {reason}, and would let its sequences "
                "read each other. Pad the batch, or add the mask that check_packing names for the plain model."
            )

    def _serve(self, arguments: dict[str, Any], unserved: str | None) -> Any:
        if reason := unserved or why_unserved(arguments, self.module.config):
            raise Unserved(reason)
        if "use_cache" in parameters_of(self.module):
            arguments["use_cache"] = False
        self._keep_proven()
        if arguments.get("output_hidden_states", self.module.config.output_hidden_states):
            self._require_hidden_states()
        call = read_call(arguments, splits_by_position=self.routes.splits_by_position)

        output, computed = self._run(call)
        self.tokens += call.shape[0] * call.shape[1]
        self.computed += computed
        return output if arguments.get("return_dict", self.module.config.return_dict) else output.to_tuple()

    def _keep_proven(self) -> None:
        """The proof holds for the kinds of module that it saw. PEFT, for one, may have added others since."""
        survey = self._survey.updated(self.module)
        if survey.has_hooks:
            raise Unserved("a hook inside the model may expect the batch's shape")
        if not survey.kinds <= self._survey.kinds:
            self.routes = prove(self.module, self.plain, in_pair=self._in_pair)
            self._serves_hidden_states = None
        self._survey = survey

    def _require_hidden_states(self) -> None:
        if self._serves_hidden_states is None:
            self._serves_hidden_states = proves_hidden_states(
                self.module, self.plain, self.routes, in_pair=self._in_pair
            )
        if not self._serves_hidden_states:
            raise Unserved("its hidden states follow the width of the batch")

    def _run(self, call: Call) -> tuple[Any, int]:
        share = not self._survey.has_active_dropout() if self.share is None else self.share
        if self.routes.flat and not call.source:
            return run_flat(self.module, self.plain, call, self.routes.flat, share=share)
        if not self.routes.parts or (call.source and not self.routes.parts.reads_source):
            raise Unserved("an encoder's states were passed")
        if self._survey.is_sharded:
            raise Unserved("parts would put the ranks of a sharded model out of step")
        return run_in_parts(self.module, self.plain, call, self.routes.parts, share=share)


def _is_traced() -> bool:
    """The plan depends on the tokens, so a compiled or exported graph cannot hold it."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
