"""The words and the tags of a tagging file come from the right columns, sentence by sentence."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_files import empty_folder, save  # noqa: F401
from support import BERT, tokenizer

import plait

SENTENCES = [("ann saw oslo", "B-PER O B-LOC"), ("owls hunt", "O O")]
ROWS = [
    {"sentence_id": number, "words": word, "labels": tag}
    for number, (words, tags) in enumerate(SENTENCES)
    for word, tag in zip(words.split(), tags.split(), strict=True)
]


def tagged(source, on_error="raise", **options):
    """Each sentence's words and tags."""
    data = plait.prepare(source, plait.recipes.tagging(tokenizer(BERT), **options), on_error=on_error, part_records=2)
    classes, found = data.spec.fields["labels"].classes, []
    for batch in plait.Loader(data, batch_size=1, shuffle=False, return_tensors="np"):
        tags = " ".join(classes[tag] for tag in batch["labels"][0] if tag != -100)
        found.append((tokenizer(BERT).decode(batch["input_ids"][0], skip_special_tokens=True), tags))
    return found


def refusal(source, **options):
    with pytest.raises(plait.RecordError) as caught:
        tagged(source, **options)
    return str(caught.value)


def written(line, *, header="", between="\n"):
    """SENTENCES, with each word's line made from the template `line`."""
    blocks = (
        "".join(
            line.format(sentence=sentence, number=number, word=word, tag=tag) + "\n"
            for number, (word, tag) in enumerate(zip(words.split(), tags.split(), strict=True), 1)
        )
        for sentence, (words, tags) in enumerate(SENTENCES)
    )
    return header + between.join(blocks)


def conll_u(*words):
    return "".join(f"{id}\t{word}\t_\t{tag}\t_\t_\t_\t_\t_\t_\n" for id, word, tag in words) + "\n"


FILES = {
    "ids.csv": written("{sentence},{word},{tag}", header="sentence_id,words,labels\n", between=""),
    "ids.tsv": written("{word}\t{tag}\t{sentence}", header="Token\tTag\tSent ID\n", between=""),
    "ids.txt": written("{sentence} {word} {tag}", header="sent_id word ner\n", between=""),
    "first-ids.csv": "Sentence #,Word,POS,Tag\nA,ann,N,B-PER\n,saw,V,O\n,oslo,N,B-LOC\nB,owls,N,O\n,hunt,V,O\n",
    "documents.csv": written("{sentence},0,{word},{tag}", header="doc_id,sentence_id,word,tag\n", between=""),
    "blank-rows.csv": written("{word};{tag}", header="word;tag\n", between=";\n"),
    "tags-between.tsv": written("{word}\t{tag}\tN", header="Word\tNER\tPOS\n"),
    "tags-first.conll": written("{tag} {word}", header="label token\n"),
    "joined.conll": written("{word} {tag}", header="word tag\n", between="\nword tag\n"),
    "chunks.txt": written("{word} NN I-NP {tag}"),
    "comment.txt": written("{word} {tag}", header="# text = a word and a tag\n"),
    "sentences.tsv": "Words\tNER Tags\n" + "".join(f"{words}\t{tags}\n" for words, tags in SENTENCES),
    "rows.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_sentences(name):
    assert tagged(save(name, FILES[name])) == SENTENCES


def test_rows_of_one_word_are_joined_from_any_source_but_not_across_files():
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet", row_group_size=2)
    assert tagged(ROWS) == tagged("a.parquet") == SENTENCES
    first = save("first.csv", "".join(FILES["ids.csv"].splitlines(keepends=True)[:4]))
    assert tagged([first, save("whole.tsv", FILES["sentences.tsv"]), first]) == [SENTENCES[0], *SENTENCES, SENTENCES[0]]


def test_sentences_of_one_word_stay_apart():
    records = [{"sentence_id": number, "tokens": "yes", "tags": "O"} for number in range(3)]
    assert tagged(records) == [("yes", "O")] * 3


def test_rows_of_one_word_need_something_that_ends_a_sentence():
    path = save("a.csv", written("{sentence},{word},{tag}", header="group,word,tag\n", between=""))
    assert "rename={'sentence_id'" in refusal(path)
    assert tagged(plait.Source(path, rename={"sentence_id": "group"})) == SENTENCES


def test_shuffled_rows_are_refused():
    assert "record 4: the rows of sentence '0' do not stand together" in refusal([*ROWS[:2], *ROWS[3:], ROWS[2]])


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_bad_row_costs_its_whole_sentence():
    path = save("a.csv", FILES["ids.csv"].replace("0,saw,O", "0,saw,,O"))
    assert tagged(path, on_error="skip") == SENTENCES[1:]


@pytest.mark.parametrize(
    ("line", "columns"),
    [
        ("{word} {tag} +", ["tokens", "tags", "column_3"]),
        ("{word} {tag} B-NP", ["tokens", "tags", "column_3"]),
        ("{word} {tag} O", ["tokens", "tags", "column_3"]),
        ("{tag}\t{word}", ["tags", "tokens"]),
        ("{number}\t{word}\t{tag}", ["number", "tokens", "tags"]),
        ("s{sentence}\t{word}\t{tag}", ["sentence_id", "tokens", "tags"]),
    ],
)
def test_columns_that_may_be_mistaken_must_be_named(line, columns):
    path = save("a.txt", written(line))
    assert f"columns={columns}" in refusal(path, on_error="skip")
    assert tagged(plait.Source(path, columns=columns)) == SENTENCES


def test_a_column_that_is_chosen_by_its_number_is_meant():
    assert tagged(save("a.txt", written("{word} {tag} +")), tags="column_2") == SENTENCES


def test_a_hash_opens_a_comment_only_where_the_words_are_numbered():
    path = save("a.tsv", "#\ta source\ta date\n" + written("{number}\t{word}\t{tag}"))
    assert tagged(plait.Source(path, columns=["number", "tokens", "tags"])) == SENTENCES
    assert tagged(plait.Source(save("b.tsv", "#\t#\nCD\t1\n"), columns=["tags", "tokens"])) == [("# 1", "# CD")]


@pytest.mark.parametrize("name", ["a.conllu", "a.conll", "a.txt"])
@pytest.mark.parametrize("columns", [None, ["n", "tokens", "lemma", "tags", *"abcdef"]])
def test_conll_u_gives_its_words_without_comments_ranges_and_empty_nodes(name, columns):
    first = conll_u(("0.1", "it", "PRON"), ("1-2", "cannot", "_"), (1, "can", "AUX"), (2, "not", "PART"))
    second = conll_u((1, "#", "SYM"), ("1.1", "is", "AUX"), (2, "new york", "PROPN"))
    source = plait.Source(save(name, f"#any\tcomment\n{first}# and another\n{second}"), columns=columns)
    assert tagged(source) == [("can not", "AUX PART"), ("# new york", "SYM PROPN")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (conll_u((1, "owls", "NOUN"), (1, "bats", "NOUN")), "must count from 1"),
        (conll_u((1, "owls", "_"), (2, "hunt", "_")), "'tags': it is empty"),
        (conll_u((1, "owls", "NOUN"), (2, "hunt", "_")), "an entry for each word"),
        (conll_u((1, "_", "NOUN"), (2, "_", "VERB")), "the words are all '_'"),
        ("1\towls\towl\tNOUN\n", "must have a cell for each"),
    ],
)
def test_conll_u_that_breaks_its_rules_or_has_no_values_is_refused(text, words):
    assert words in refusal(save("a.conllu", text))


def test_untagged_conll_u_serves_inference_and_a_folder_gives_it():
    Path("data").mkdir()
    save("data/a.conllu", conll_u((1, "owls", "_"), (2, "hunt", "_")))
    assert len(plait.prepare("data", plait.recipes.tagging(tokenizer(BERT)).for_inference())) == 1


def test_two_columns_of_tags_that_differ_need_a_choice():
    records = [{"tokens": ["ann", "ran"], "tags": ["N", "V"], "ner_tags": ["B-PER", "O"], "label": "sport"}]
    assert "drop=['ner_tags']" in refusal(records, on_error="skip")
    assert tagged(records, tags="ner_tags") == [("ann ran", "B-PER O")]
    assert tagged(plait.Source(records, drop=["ner_tags"])) == [("ann ran", "N V")]


def test_numbered_tags_bring_their_names():
    datasets = pytest.importorskip("datasets")
    names = datasets.ClassLabel(names=["O", "B-PER", "B-LOC"])
    lists = datasets.Dataset.from_list(
        [{"tokens": words.split(), "ner_tags": tags.split()} for words, tags in SENTENCES]
    )
    lists = lists.cast_column("ner_tags", datasets.Sequence(names))
    lists.to_parquet("a.parquet")
    for source in (lists, "a.parquet", datasets.Dataset.from_list(ROWS).cast_column("labels", names)):
        assert tagged(source, classes=["B-LOC", "B-PER", "O"]) == SENTENCES


def test_the_columns_that_an_error_suggests_give_the_likeliest_tags(tmp_path):
    (path := tmp_path / "a.iob2").write_text("1\tAnn\tB-PER\t-\tsam\n2\tran\tO\t-\t-\n")
    with pytest.raises(plait.RecordError, match=r"\['number', 'tokens', 'tags', 'column_4', 'column_5'\]"):
        plait.prepare(path, plait.recipes.tagging(tokenizer(BERT)))
