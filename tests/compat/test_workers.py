import json
import operator
from functools import partial

import pytest
from fairseq_stand_ins import BOS, EOS, Bpe, Dictionary
from support import BART, BERT, GPT2, plain, tokenizer

torch = pytest.importorskip("torch")

from plait.compat import brio, coencoder, extensible, ofa, simlm


def test_every_drop_in_gives_the_same_batch_in_a_spawned_worker(tmp_path):
    record = {"article_untok": ["Owls hunt."], "abstract_untok": ["Owls."], "candidates_untok": [[["Hunt."], 0.5]]}
    (tmp_path / "0.json").write_text(json.dumps(record))
    trie = ofa.Trie(EOS)
    trie.insert([BOS, 117, EOS])
    cola = ofa.COLADataset("train", [("Owls hunt.", "0")], Bpe(), Dictionary(), constraint_trie=trie)
    dual = coencoder.CoEncoderDualTokenizer(tokenizer(BERT), tokenizer(GPT2))
    chunked = {"input_ids": [5], "placeholder_indices": [0], "super_input_ids": [[7]], "super_token_indices": [[0]]}
    jobs = [
        partial(simlm.BiencoderCollator(tokenizer(BERT)), [{"q_input_ids": [5], "d_input_ids": [[6], [7, 8]]}]),
        partial(extensible.SuperTokenCollator(0), [chunked]),
        partial(operator.getitem, brio.BrioDataset(tmp_path, BART), 0),
        partial(cola.collater, [cola[0]]),
        partial(dual.pad, [dual("Owls", "hunt"), dual(text="at night")], return_tensors="pt"),
    ]
    loader = torch.utils.data.DataLoader(
        jobs, batch_size=None, collate_fn=operator.call, num_workers=1, multiprocessing_context="spawn"
    )
    assert [plain(dict(batch)) for batch in loader] == [plain(dict(job())) for job in jobs]
