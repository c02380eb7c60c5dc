"""What stores and loader states of earlier revisions lack, and how it is made up."""

from __future__ import annotations

import datetime
from dataclasses import replace

import numpy as np

from plait._data.store.manifest import Manifest
from plait._encoding.chat.options import templates_of
from plait._encoding.fields.chat import ChatNode
from plait._encoding.fields.choices import answer_of
from plait._encoding.fields.stream import StreamNode
from plait._encoding.spec import Spec
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.one_stream import field_at
from plait._encoding.spec.spec import compiled_of, declaration_of
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import Kind
from plait._encoding.text.token_row import TokenRow


def compiled_for(manifest: Manifest, spec: Spec) -> CompiledSpec:
    """The spec as it lays out that store: with the tokens that the choices had when the store was made.

    A store holds them from revision 3 on. Revision 2 had today's.
    """
    today, declaration = compiled_of(spec), declaration_of(spec)
    is_first = manifest.revision == 1 and bool(today.choice_tokens)
    if not is_first and manifest.about.get("choices", today.choice_tokens) == today.choice_tokens:
        return today
    compiled = CompiledSpec(**declaration)
    for group in compiled.groups if is_first else ():
        for number, node in enumerate(group.nodes):
            if isinstance(node, StreamNode) and node.choices:  # a member kept its choice in inference too
                field = field_at(declaration, node.path.replace("/", "."))
                group.nodes[number] = field._compile(replace(node.where, new_tokens=None))
    for name, node in compiled.all_streams.items():
        if node.choices and is_first:
            node.choices.use_tokens([_choice_in_revision_1(node, sample) for sample in node.choices.samples])
        elif node.choices:
            node.choices.use_tokens(manifest.about["choices"][name])
    return compiled


def _choice_in_revision_1(node: StreamNode, sample: TokenRow) -> list[int]:
    """It left out white space before the answer, ended a turn at the first control token, and added none."""
    assert node.tokenizer is not None
    backend, rendered = backend_of(node.tokenizer), sample.source.rendered
    answer = next(span for span in rendered.spans if span.slot.supervise)
    if isinstance(node, ChatNode):
        text = rendered.segments[0]
        control = backend.control_pattern.search(text, answer.end)
        end = len(text) if control is None else control.end()
        if control and not backend.control_pattern.search(_templates_own_ending(node)):
            end = control.start()
        first, stop = sample.touching(0, rendered.turns[0][0], end)
    else:
        first, stop = sample.touching(answer.segment, answer.start, answer.end)
        stop += bool(stop < len(sample.ids) and backend.is_control[sample.ids[stop]])
    sample.kinds = np.zeros(len(sample.ids), np.uint8)
    sample.kinds[first:stop] = Kind.SUPERVISED
    return answer_of(sample)[1]


def _templates_own_ending(node: ChatNode) -> str:
    """What the chat template itself writes after the last answer."""
    answer, field = "918273645", node.field
    template = templates_of(field.tokenizer, field.chat_template)["default"]
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
    return template.render(chat, None, field.template_kwargs or {}, datetime.date.today()).rpartition(answer)[2]


def replaced_fingerprints(manifest: Manifest) -> dict[str, str] | None:
    """Those of the store that this one replaced, if it vouches for all its plans.

    Revision 2 deleted such a store of revision 1, so its states have nowhere else to resume.
    """
    replaced = manifest.about.get("predecessor")
    return replaced["fingerprints"] if replaced and replaced["change"] is None else None
