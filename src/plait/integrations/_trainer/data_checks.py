"""Refuse a dataset whose token ids, class numbers or labels would mean something else to the model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from plait._core.errors import Error, show
from plait._data.dataset.record_set import NamedDatasets, RecordSet
from plait._encoding.fields.labels.classes import class_name
from plait._encoding.fields.streams.chat import Chat
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.fields.streams.tokens import TokensNode
from plait._encoding.spec import Spec
from plait._encoding.spec.classes import classes_held
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.text.backend import backend_of
from plait._encoding.text.tokenizer import Tokenizer
from plait._model.anatomy import is_masked_lm
from plait.integrations._tokenizers import PROBE, tokenizer_difference

_SAMPLED_TOKENS = 500
_MOST_RENAMED = 0.1  # the share of a vocabulary that may have other names, as reserved tokens often do


def require_like_training_set(trained: NamedDatasets, records: RecordSet, *, has_default_loss: bool) -> None:
    """Refuse a dataset that numbers its classes or its tokens otherwise than the training set."""
    first, *others = trained.named_datasets.values()
    if not trained.separate:
        _require_trained_classes(first.spec, records.spec)
    if records is first or (others and not has_default_loss):  # the user's loss may have a model for each dataset
        return
    trained_ids, ids = _probe_ids(first.compiled), _probe_ids(records.compiled)
    if trained_ids and ids and trained_ids.isdisjoint(ids):
        raise Error("One dataset was prepared with another tokenizer than the training set. Use one for all.")


def _require_trained_classes(trained: Spec, other: Spec) -> None:
    """Refuse other numbers for the classes. The other dataset may lack the last classes."""
    trained_fields, other_fields = classes_held(trained.fields), classes_held(other.fields)
    for name in trained_fields.keys() & other_fields.keys():
        learnt, classes = trained_fields[name][0], other_fields[name][0]
        if tuple(classes) != tuple(learnt)[: len(classes)]:
            raise Error(
                f"This dataset numbers the classes of {name!r} as {show(classes)}, and the training set as "
                f"{show(learnt)}. Prepare it with the training set's spec."
            )


def require_models_tokenizer(compiled: CompiledSpec, head: Any, processing_class: Any) -> None:
    if processing_class is not None:
        _require_same_tokenizer(compiled, processing_class)
    elif head is not None:
        _require_models_vocabulary(compiled, head.config)


def _require_same_tokenizer(compiled: CompiledSpec, processing_class: Any) -> None:
    """Refuse data whose tokenizer or chat template is not that of `processing_class`, which is saved with the model."""
    given = getattr(processing_class, "tokenizer", processing_class)
    tokenizers = _tokenizers_of(compiled)
    if not tokenizers or not hasattr(given, "backend_tokenizer"):
        return
    differences = [tokenizer_difference(each, given) for each in tokenizers]
    if all(differences):
        raise Error(
            f"The data was prepared with another tokenizer than the Trainer's processing_class: {differences[0]}. "
            "Prepare it with the model's tokenizer, and pass that one."
        )
    saved = given.chat_template
    names_and_templates = [*saved, *saved.values()] if isinstance(saved, dict) else [saved]
    for node in compiled.text_streams:
        template = node.field.chat_template if isinstance(node.field, Chat) else None
        if template and node.tokenizer in tokenizers and template not in names_and_templates:
            raise Error(
                "The spec has a chat template of its own, but the model would be saved with processing_class, "
                "which lacks it. Set that tokenizer's chat_template to the spec's."
            )


def _require_models_vocabulary(compiled: CompiledSpec, config: Any) -> None:
    """Compare the data's tokenizer with the one in the model's folder, for a Trainer with no `processing_class`."""
    tokenizers = _tokenizers_of(compiled)
    if not tokenizers or not config.name_or_path:
        return
    original = _vocabulary_at(config.name_or_path)
    size = getattr(config.get_text_config(), "vocab_size", None)
    was_resized = any(
        size == each.traits.size and abs(size - len(original)) > _MOST_RENAMED * size for each in tokenizers
    )
    if not original or was_resized:
        return
    sample = list(original.items())[:: max(len(original) // _SAMPLED_TOKENS, 1)]
    mismatches = [sum(backend_of(each).id_of(token) != id for token, id in sample) for each in tokenizers]
    if min(mismatches) > _MOST_RENAMED * len(sample):
        raise Error(
            f"The data was prepared with another tokenizer than that of {show(config.name_or_path)}, which the model "
            "comes from. Prepare it with that one. If the model is to learn a new vocabulary, give the Trainer its "
            "tokenizer as processing_class."
        )


def _probe_ids(compiled: CompiledSpec) -> set[bytes]:
    return {backend_of(each).encode([PROBE])[0].tobytes() for each in _tokenizers_of(compiled)}


def _tokenizers_of(compiled: CompiledSpec) -> list[Tokenizer]:
    """List the tokenizers of the main field or, with none, of all streams. A user's field has those that it reads."""
    return [node.tokenizer for node in compiled.text_streams if compiled.main in (None, node.path.partition(".")[0])]


def _vocabulary_at(name: str) -> Mapping[str, int]:
    try:
        path = cached_file(name, "tokenizer.json")
        vocabulary = json.loads(Path(str(path)).read_text(encoding="utf-8"))["model"]["vocab"]
        return vocabulary if isinstance(vocabulary, dict) else {token: id for id, (token, _) in enumerate(vocabulary)}
    except (OSError, ValueError, KeyError):  # a model may come without a tokenizer
        return {}


def is_classifier(model: Any) -> bool:
    return any(kind.__name__.endswith("Classification") for kind in type(model).__mro__) and hasattr(model, "config")


def match_classes(config: Any, spec: Spec, *, is_trained_on: bool, has_default_loss: bool) -> None:
    """Refuse a head with other classes than the data's `labels`. If the head's have no names, give it the data's."""
    classes, is_multi_label = classes_held(spec.fields).get("labels", ((), False))
    if not classes:
        return
    head_classes = [str(config.id2label[number]) for number in range(config.num_labels)]
    has_names = head_classes != [f"LABEL_{number}" for number in range(config.num_labels)]
    if has_names:
        _require_same_names(head_classes, classes)
    elif len(classes) != len(head_classes):
        if not has_default_loss:  # the user's loss may read one output as two classes
            return
        raise Error(
            f"The model has {len(head_classes)} labels, but the data {len(classes)} classes: {show(classes)}. Load "
            f"the model with num_labels={len(classes)}, or prepare the data with all of the model's as classes=."
        )
    elif is_trained_on:
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {name: number for number, name in config.id2label.items()}
    if is_multi_label and is_trained_on and config.problem_type is None:  # a pipeline chooses its sigmoid by this
        config.problem_type = "multi_label_classification"


def _require_same_names(head_classes: Sequence[str], classes: Sequence[Any]) -> None:
    """Compare loosely: the data may lack the head's last classes, and call its "NEGATIVE" "neg" or by its number."""
    head_names = [class_name(each).casefold() for each in head_classes]
    names = [class_name(each).casefold() for each in classes]

    def fits(number: int, name: str) -> bool:
        if name in head_names:
            return head_names[number] == name
        return name == str(number) or head_names[number].startswith(name) or name.startswith(head_names[number])

    if len(names) > len(head_names) or not all(fits(number, name) for number, name in enumerate(names)):
        raise Error(
            f"The model numbers its classes as {show(head_classes)}, and the data as {show(classes)}. Prepare the "
            "data with classes= in the order of model.config.id2label. To give the head the data's classes, load the "
            "model with those as id2label=."
        )


def values_at_labels(records: RecordSet) -> list[str]:
    """Name the values with an entry for each label: those added `per="label"`, and those of `Tokens(values=)`."""
    declared = [node.extras for node in records.compiled.streams.values() if isinstance(node, TokensNode)]
    return [*(name for _, name in records.per_label), *(name for names in declared for name in names)]


def require_hidden_labels(head: Any, compiled: CompiledSpec) -> None:
    """Refuse labels that are tokens of the input, for a model that sees all of its input and would copy them."""
    node = compiled.streams.get(compiled.main or "")
    makes_labels = isinstance(node, RenderedNode) or (isinstance(node, TokensNode) and bool(node.field.supervise))
    labels_are_inputs = node is not None and makes_labels and "labels" in node.inputs and not node.is_masked
    labels_are_replaced = compiled.outputs and compiled.outputs.get("labels") != ("labels",)
    if labels_are_inputs and not labels_are_replaced and (is_masked_lm(head) or head.config.is_encoder_decoder):
        recipe = "seq2seq" if head.config.is_encoder_decoder else "masked_lm"
        raise Error(
            f"{type(head).__name__} sees all of its input, and the labels are tokens of that input, so it would learn "
            f"to copy them. Use recipes.{recipe}, or a causal model. If you mean it, pass a loss_fn."
        )
