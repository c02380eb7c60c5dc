"""Whether a class has the same number in a dataset, in the training set and in the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.errors import Error, show
from plait._data.dataset import Dataset
from plait._encoding.fields.labels.classes import class_name
from plait._encoding.spec.classes import classes_held


def is_classifier(model: Any) -> bool:
    return any(kind.__name__.endswith("Classification") for kind in type(model).__mro__) and hasattr(model, "config")


def require_same_classes(trained: Dataset, evaluated: Dataset) -> None:
    learnt, own = (classes_held(data.spec.fields) for data in (trained, evaluated))
    for name in learnt.keys() & own.keys():
        if tuple(own[name][0]) != tuple(learnt[name][0])[: len(own[name][0])]:
            raise Error(
                f"This dataset numbers the classes of {name!r} as {show(own[name][0])}, and the training set as "
                f"{show(learnt[name][0])}. Prepare it with the training set's spec."
            )


def fit_classes(config: Any, data: Dataset, *, is_trained_on: bool, has_default_loss: bool) -> None:
    """Refuse a head with other classes than the data's `labels`. One whose classes have no names gets the data's."""
    classes, is_multi_label = classes_held(data.spec.fields).get("labels", ((), False))
    if not classes:
        return
    own = [str(config.id2label[number]) for number in range(config.num_labels)]
    if own != [f"LABEL_{number}" for number in range(len(own))]:
        _require_same_names(own, classes)
    elif len(classes) != len(own):
        if not has_default_loss:  # another may read one output as two classes
            return
        raise Error(
            f"The model has {len(own)} labels, but the data {len(classes)} classes: {show(classes)}. Load the model "
            f"with num_labels={len(classes)}, or prepare the data with all of the model's as classes=."
        )
    elif is_trained_on:
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {name: number for number, name in config.id2label.items()}
    if is_multi_label and is_trained_on and config.problem_type is None:  # a pipeline chooses its sigmoid by this
        config.problem_type = "multi_label_classification"


def _require_same_names(own: Sequence[str], classes: Sequence[Any]) -> None:
    """The data may lack the model's last classes, and have "neg" for its "NEGATIVE" or a class's number for it."""
    models, names = ([class_name(each).casefold() for each in listed] for listed in (own, classes))

    def fits(number: int, name: str) -> bool:
        if name in models:
            return models[number] == name
        return name == str(number) or models[number].startswith(name) or name.startswith(models[number])

    if len(names) > len(models) or not all(fits(number, name) for number, name in enumerate(names)):
        raise Error(
            f"The model numbers its classes as {show(own)}, and the data as {show(classes)}. Prepare the data with "
            "classes= in the order of model.config.id2label. To give the head the data's classes, load the model "
            "with those as id2label=."
        )
