"""The check of a pack does not pass for lack of a trial."""

import pytest

torch = pytest.importorskip("torch")

from architectures import build

import plait
from plait import ops


class RunsOutOfMemoryOnce(torch.nn.Identity):
    has_failed = False

    def forward(self, states):
        if not self.has_failed:
            self.has_failed = True
            raise torch.cuda.OutOfMemoryError("no memory left")
        return states


@pytest.mark.newest
def test_a_trial_that_runs_out_of_memory_is_made_again():
    model = build("distilbert", "MaskedLM")
    model.activation = RunsOutOfMemoryOnce()
    spec = plait.Spec({"text": plait.Tokens("ids", aligned={"labels": "ids"}, layout="packed")})
    pack = spec.collate([{"ids": [5, 6, 7]}, {"ids": [9, 8, 7, 6]}]).main
    with pytest.raises(torch.cuda.OutOfMemoryError):
        ops.label_log_probs(model, pack)
    with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
        ops.label_log_probs(model, pack)
