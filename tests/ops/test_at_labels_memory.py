"""Memory follows the distinct tokens and one chunk of logits, and never the batch's shape."""

import pytest

torch = pytest.importorskip("torch")

from architectures import build
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plait
from plait import ops

pytestmark = pytest.mark.newest


class Allocations(TorchDispatchMode):
    """Records the entries of the largest tensor, and the most bytes of large tensors that were alive at once."""

    def __init__(self):
        super().__init__()
        self.largest = 0
        self.peak = 0
        self._alive = {}

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self.largest = max(self.largest, storage.nbytes() // tensor.element_size())
            if storage.nbytes() > 2**20:
                self._alive = {each: size for each, size in self._alive.items() if not each.expired()}
                self._alive[StorageWeakRef(storage)] = storage.nbytes()
                self.peak = max(self.peak, sum(self._alive.values()))
        return result


def turns(layout, *, learns_history):
    """Return 160 rows of up to 900 tokens, nearly all of which are one trajectory's."""
    history = torch.randint(5, 16, (900,), generator=torch.Generator().manual_seed(0)).tolist()
    records = []
    for number in range(160):
        ids = [*history[: 897 - number // 20 * 30], 2, 3, 5 + number % 2]
        labels = ids if learns_history else [-100] * (len(ids) - 3) + ids[-3:]
        records.append({"ids": ids, "labels": labels, "old": [0.5] * len(ids)})
    aligned = {"labels": "labels", "old": plait.Value("old", "float32")}
    return plait.Spec({"text": plait.Tokens("ids", aligned=aligned, **layout)}).collate(records).main


def ratio(logits, labels, old):
    return (logits.log_softmax(1).gather(1, labels[:, None])[:, 0] - old).exp()


HYBRID = {"layer_types": ["linear_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "options", "layout", "learns_history"),
    [
        ("llama", {}, {}, False),
        ("llama", {}, {"padding_side": "left"}, False),
        ("llama", {}, {"layout": "packed"}, True),
        ("qwen3_moe", {"output_router_logits": True, "output_hidden_states": True}, {}, False),
        ("qwen3_5_text", HYBRID, {}, False),
        ("qwen3_5_text", HYBRID, {"layout": "packed"}, False),
    ],
)
def test_no_tensor_has_a_vector_for_each_cell(kind, options, layout, learns_history):
    model = plait.compact(build(kind, vocab_size=16, **options)).train()
    stream = turns(layout, learns_history=learns_history)
    with Allocations() as allocations:
        ops.at_labels(model, stream, ratio, old=stream["old"]).sum().backward()
    assert plait.savings(model).computed < 1500  # with the trial of a pack or of left padding
    assert allocations.largest < 4 * stream["input_ids"].numel()  # the narrowest such vector has one entry an expert


@pytest.mark.parametrize("gradients", [False, True])
def test_what_fn_keeps_does_not_grow_with_the_labels(gradients):
    model = plait.compact(build("llama", vocab_size=512))

    def keeping(logits, _labels):
        return logits.softmax(1).square()[:, 0], logits[:, :2]  # views, of tensors that autograd saves too

    def peak(rows):
        ids = torch.arange(5, 105).expand(rows, -1)
        with Allocations() as allocations, torch.set_grad_enabled(gradients):
            loss = sum(each.sum() for each in ops.at_labels(model, {"input_ids": ids, "labels": ids}, keeping))
            if gradients:
                loss.backward()
        return allocations.peak

    assert peak(400) < 1.1 * peak(125)
