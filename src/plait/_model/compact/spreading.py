"""From the tokens that were computed back to the call's own rows."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array
from plait._model.compact.calls import Call, Unserved


def spread(output: Any, call: Call, back: Array, count: int) -> Any:
    """Give a backbone's output for `count` tokens in one row the shape of the call, apart from its `pooler_output`.

    Args:
        back: The token of each cell, row by row. A cell that was not computed has `count`, and gets zeros.
    """
    if call.shape == (1, count) and (back == np.arange(count)).all():
        return output
    cells = torch.from_numpy(back).to(call.tokens.device)

    @cache  # the last of the hidden states is also an output by itself, and stays the same tensor
    def of_tensor(name: str, values: Tensor) -> Tensor:
        if values.ndim >= 3 and values.shape[:2] == (1, count):
            return _at(values.squeeze(0), cells).unflatten(0, call.shape)
        if name == "router_logits" and values.ndim == 2 and len(values) == count:
            return _at(values, cells)
        raise Unserved(f"its {name} does not have one entry for each token")

    for number, (name, values) in enumerate(list(output.items())):
        if number == 0 and call.wanted is not None and "pooler_output" not in output:
            output[name] = _at(values.squeeze(0), cells[call.wanted.cells(call.shape[1]).to(cells.device)])
        elif name != "pooler_output":
            output[name] = _mapped(partial(of_tensor, "states" if "hidden_state" in name else name), values, name)
    return output


def _mapped(change: Any, values: Any, name: str) -> Any:
    if isinstance(values, tuple | list):
        return type(values)(_mapped(change, each, name) for each in values)
    if values is not None and not isinstance(values, Tensor):
        raise Unserved(f"its {name} does not have one entry for each token")
    return None if values is None else change(values)


def _at(values: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])]).index_select(0, tokens.to(values.device))
