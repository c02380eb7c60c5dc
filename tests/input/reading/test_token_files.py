"""Files of token ids give the rows that their documents give as text, whole or streamed."""

import functools
import itertools
import random
import struct
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest
import tokenizers
import transformers
from reading_files import serving
from support import BERT, GPT2, ROBERTA, SMOL, XLMR, sentence, tokenizer

import plait

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

_RNG = random.Random(0)
TEXTS = [sentence(_RNG, 1, _RNG.choice([3, 12, 90])) for _ in range(60)]
TEXTS[7:7] = [TEXTS[3], sentence(_RNG, 6000, 6000), "\n\n"]
MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}
BOTH_WAYS = pytest.mark.parametrize("streaming", [False, True])


@functools.cache
def spec_of(name=GPT2, **options):
    return plait.recipes.pretraining(tokenizer(name), max_length=32, **options)


def ids_of(name=GPT2, *, special=False):
    return tokenizer(name)(TEXTS, add_special_tokens=special)["input_ids"]


def ended(name=GPT2):
    return [[*ids, tokenizer(name).eos_token_id] for ids in ids_of(name)]


def flat(documents, dtype):
    return np.array([id for ids in documents for id in ids], dtype)


def write_raw(path, documents, dtype="uint16"):
    flat(documents, dtype).tofile(path)
    return path


def write_llm_c(path, documents, dtype):
    header, ids = np.zeros(256, np.int32), flat(documents, dtype)
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(ids)
    path.write_bytes(header.tobytes() + ids.tobytes())
    return path


def write_megatron(path, documents, dtype="uint16", *, sequence_length=1 << 30, bounds=None):
    pieces = [[ids[at : at + sequence_length] for at in range(0, len(ids), sequence_length)] for ids in documents]
    lengths = np.array([len(sequence) for own in pieces for sequence in own], "<i4")
    pointers = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    bounds = np.array(bounds or [0, *itertools.accumulate(map(len, pieces))], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(bounds))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + bounds.tobytes())
    return write_raw(path, documents, dtype)


def rows(source, spec=None, *, streaming=False, **options):
    if streaming:
        options.setdefault("slice_bytes", 1024)
    data = plait.prepare(source, spec or spec_of(), streaming=streaming, **options)
    found = []
    for batch in plait.Loader(data, batch_size=64, shuffle=False, return_tensors="np"):
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True):
            found.append((ids[mask == 1].tolist(), labels[mask == 1].tolist()))
    return sorted(found)


@functools.cache
def as_text(name=GPT2, **options):
    return rows([{"text": text} for text in TEXTS], spec_of(name, **options))


def refusal(source, spec=None, **options):
    with pytest.raises(plait.RecordError) as caught:
        rows(source, spec, **options)
    return str(caught.value)


@BOTH_WAYS
class TestTheRowsAreThoseOfTheText:
    @pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
    @pytest.mark.parametrize("name", ["raw.bin", "olmo.npy"])
    def test_a_raw_array(self, tmp_path, streaming, name, dtype):
        assert rows(write_raw(tmp_path / name, ended(), dtype), streaming=streaming) == as_text()

    @pytest.mark.parametrize("dtype", ["<u2", ">u4", "<i8"])
    def test_a_numpy_array(self, tmp_path, streaming, dtype):
        np.save(tmp_path / "a.npy", flat(ended(), dtype))
        assert rows(tmp_path / "a.npy", streaming=streaming) == as_text()

    @pytest.mark.parametrize("dtype", ["uint16", "uint32"])
    def test_llm_c_with_the_end_token_first(self, tmp_path, streaming, dtype):
        documents = [[tokenizer(GPT2).eos_token_id, *ids] for ids in ids_of()]
        assert rows(write_llm_c(tmp_path / "a.bin", documents, dtype), streaming=streaming) == as_text()

    @pytest.mark.parametrize("dtype", ["uint16", "int32", "int64", "float32", "float64"])
    def test_megatron_with_documents_of_several_sequences(self, tmp_path, streaming, dtype):
        path = write_megatron(tmp_path / "a.bin", [*ended(), []], dtype, sequence_length=7)
        assert rows(path, streaming=streaming) == as_text()

    @pytest.mark.parametrize("bounds", [None, [0]])
    def test_megatron_without_end_tokens(self, tmp_path, streaming, bounds):
        assert rows(write_megatron(tmp_path / "a.bin", ids_of(), bounds=bounds), streaming=streaming) == as_text()

    @pytest.mark.parametrize("write", [write_raw, write_megatron])
    @pytest.mark.parametrize(("name", "dtype"), [(ROBERTA, "uint16"), (BERT, "int32"), (XLMR, "int32")])
    def test_no_special_token_is_doubled(self, tmp_path, streaming, write, name, dtype):
        documents = ids_of(name, special=True)
        spec, expected = spec_of(name, overlap=3), as_text(name, overlap=3)
        assert rows(write(tmp_path / "a.bin", documents, dtype), spec, streaming=streaming) == expected

    def test_start_tokens_alone_divide_documents(self, tmp_path, streaming):
        path = write_raw(tmp_path / "a.bin", [ids[:-1] for ids in ids_of(ROBERTA, special=True)])
        assert rows(path, spec_of(ROBERTA), streaming=streaming) == as_text(ROBERTA)

    @pytest.mark.parametrize("dtype", ["uint16", "uint32"])
    def test_an_end_token_of_zero_with_padding_at_the_end(self, tmp_path, streaming, dtype):
        tok = transformers.AutoTokenizer.from_pretrained(SMOL, eos_token="<|endoftext|>")
        path = write_raw(tmp_path / "a.bin", [*([*ids, 0] for ids in ids_of(SMOL)), [0] * 3000], dtype)
        spec = plait.recipes.pretraining(tok, max_length=32, add_eos=False)
        assert rows(path, spec, streaming=streaming) == rows([{"text": text} for text in TEXTS], spec)

    def test_a_folder_a_glob_and_a_list_with_text(self, tmp_path, streaming):
        (folder := tmp_path / "tokens").mkdir()
        write_megatron(folder / "a.bin", ids_of()[:20])
        write_raw(folder / "b.bin", ended()[20:40])
        (tmp_path / "c.txt").write_text("\n".join(TEXTS[40:]))
        (tmp_path / "files.list").write_text("tokens/a.bin\ntokens/b.bin\n")
        for source in (folder, folder / "*", tmp_path / "files.list"):
            assert rows([source, tmp_path / "c.txt"], streaming=streaming) == as_text()

    def test_a_text_file_that_ends_in_bin_stays_text(self, tmp_path, streaming):
        (tmp_path / "a.bin").write_text("\n".join(TEXTS))
        assert rows(tmp_path / "a.bin", streaming=streaming) == as_text()

    @pytest.mark.parametrize("write", [write_raw, write_megatron])
    def test_on_a_web_server(self, tmp_path, streaming, write):
        write(tmp_path / "a.bin", ended() if write is write_raw else ids_of())
        with serving(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as host:
            options = {"slice_bytes": 8192} if streaming else {}
            assert rows(f"http://{host}/a.bin?key=1", streaming=streaming, **options) == as_text()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_megatrons_small_types_serve_small_vocabularies(tmp_path, dtype):
    model = tokenizers.models.WordLevel({word: id for id, word in enumerate(["<end>", "<unk>", "a", "b"])}, "<unk>")
    tok = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), eos_token="<end>")
    path = write_megatron(tmp_path / "a.bin", [[2, 3, 0], [3]], dtype)
    assert [ids for ids, _ in rows(path, plait.recipes.pretraining(tok, max_length=8))] == [[2, 3, 0], [3, 0]]


def test_a_store_has_the_texts_records_in_their_order(tmp_path):
    def described(source):
        data = plait.prepare(source, spec_of())
        [batch] = plait.Loader(data, batch_size=10_000, shuffle=False, return_tensors="np")
        return batch.info.records.tolist(), batch["input_ids"].tolist(), data.summary

    expected = described([{"text": text} for text in TEXTS])
    assert described(write_raw(tmp_path / "a.bin", ended())) == expected
    assert described(write_megatron(tmp_path / "b.bin", ended())) == expected
    assert "a.bin" in plait.inspect(tmp_path / "a.bin", spec_of()).to_text()


def test_another_index_gives_another_store(tmp_path):
    path = write_megatron(tmp_path / "a.bin", [[5, 6], [7, 8]])
    assert len(plait.prepare(path, spec_of())) == 2
    write_megatron(path, [[5, 6, 7, 8]])
    assert len(plait.prepare(path, spec_of())) == 1


def test_a_streamed_record_knows_its_place(tmp_path):
    paths = [write_raw(tmp_path / "a.bin", [[5, 6, 50256], [7]]), write_megatron(tmp_path / "b.bin", [[8, 9], [10]])]
    found = {}
    for batch in plait.Loader(plait.prepare(paths, spec_of(), streaming=True), batch_size=4, return_tensors="np"):
        found |= dict(zip(batch["input_ids"][:, 0].tolist(), map(str, batch.info.origins), strict=True))
    places = {5: "a.bin, token 0", 7: "a.bin, token 3", 8: "b.bin, document 0", 10: "b.bin, document 1"}
    assert found == {id: f"{tmp_path}/{place}" for id, place in places.items()}


@BOTH_WAYS
class TestRefusals:
    @pytest.mark.parametrize("write", [write_raw, write_megatron])
    @pytest.mark.parametrize(("dtype", "id"), [("uint16", 50257), ("int32", 128000), ("int32", -100)])
    def test_an_id_outside_the_vocabulary_is_never_skipped(self, tmp_path, streaming, write, dtype, id):
        path = write(tmp_path / "a.bin", [*ended(), [5, id]], dtype)
        assert "but the tokenizer has 50,257 ids" in refusal(path, streaming=streaming, on_error="skip")

    @pytest.mark.parametrize("ids", [[70_000, 500, 600], list(range(70_000, 70_020))])
    def test_wider_ids_of_another_tokenizer_are_not_read_as_pairs(self, tmp_path, streaming, ids):
        assert "the id 70000" in refusal(write_raw(tmp_path / "a.bin", [ids], "uint32"), streaming=streaming)

    def test_a_type_too_small_for_the_tokenizer(self, tmp_path, streaming):
        path = write_raw(tmp_path / "a.bin", ended())
        assert "uint16, which cannot hold" in refusal(path, spec_of(XLMR), streaming=streaming)

    def test_ids_that_could_be_of_two_types(self, tmp_path, streaming):
        tok = transformers.AutoTokenizer.from_pretrained(SMOL, eos_token="<|endoftext|>")
        path = write_raw(tmp_path / "a.bin", [[500, 0], [600, 0]])
        assert "numpy.save" in refusal(path, plait.recipes.pretraining(tok, max_length=8), streaming=streaming)

    @pytest.mark.parametrize("write", [write_raw, write_megatron])
    def test_documents_that_end_in_another_token(self, tmp_path, streaming, write):
        path = write(tmp_path / "a.bin", [[*ids, 0] for ids in ids_of(SMOL)])
        assert "eos_token='<|endoftext|>'" in refusal(path, spec_of(SMOL), streaming=streaming)

    @pytest.mark.parametrize("name", ["llm_c.bin", "numpy.npy", "megatron.bin", "megatron.idx"])
    def test_a_file_that_is_cut_off(self, tmp_path, streaming, name):
        write_llm_c(tmp_path / "llm_c.bin", ended(), "uint16")
        np.save(tmp_path / "numpy.npy", flat(ended(), "uint16"))
        write_megatron(tmp_path / "megatron.bin", ended())
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-8])
        message = refusal(tmp_path / name.replace("idx", "bin"), streaming=streaming)
        assert name in message
        assert "incomplete" in message

    @pytest.mark.parametrize("bounds", [[0, 2], [0, 2, 1, 3], [0, 9, 3]])
    def test_an_index_that_would_lose_or_repeat_sequences(self, tmp_path, streaming, bounds):
        path = write_megatron(tmp_path / "a.bin", [[5], [6], [7]], bounds=bounds)
        assert "build the index again" in refusal(path, streaming=streaming)

    @pytest.mark.parametrize(("array", "words"), [(np.ones((2, 3), int), "ravel"), (np.ones(3), "whole numbers")])
    def test_an_array_that_is_no_run_of_ids(self, tmp_path, streaming, array, words):
        np.save(tmp_path / "a.npy", array)
        assert words in refusal(tmp_path / "a.npy", streaming=streaming)

    def test_what_needs_text(self, tmp_path, streaming):
        path = write_megatron(tmp_path / "a.bin", ended())
        assert "recipes.pretraining" in refusal(path, plait.recipes.masked_lm(tokenizer(BERT)), streaming=streaming)
        assert "map=" in refusal(plait.Source(path, map=dict), streaming=streaming)
        assert "a.bin" in refusal(path.with_suffix(".idx"), streaming=streaming)


def test_streamed_tokens_fill_packed_rows(tmp_path):
    path = write_megatron(tmp_path / "a.bin", [[*ids, number] for number in range(10) for ids in ids_of()])
    spec = plait.recipes.pretraining(tokenizer(GPT2), max_length=32, layout=plait.Packed(rows=4))

    def targets(**options):
        batches = list(plait.Loader(plait.prepare(path, spec, **options), max_tokens=128, return_tensors="np"))
        assert np.mean([batch["seq_idx"] >= 0 for batch in batches]) > 0.97
        labels = np.stack([batch["labels"] for batch in batches])
        assert labels.shape[1:] == (4, 32)
        return np.sort(labels[labels != -100]).tolist()

    assert targets(streaming=True, slice_bytes=2048) == targets()


def test_a_long_start_without_an_end_token_gets_a_warning(tmp_path):
    (np.arange(200_000) % 50_000).astype(np.uint16).tofile(tmp_path / "other.bin")
    with pytest.warns(UserWarning, match=r"other\.bin has no end token .* another tokenizer"):
        plait.prepare(tmp_path / "other.bin", plait.recipes.pretraining("openai-community/gpt2", max_length=1024))
