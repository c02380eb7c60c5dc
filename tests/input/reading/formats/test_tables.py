import csv
import gzip
import io
import random

import pytest
from reading_files import column, empty_folder, prepared, refusal, save, skipped  # noqa: F401
from support import BERT, tokenizer

import plait

AS_SAVED = {
    "plain.csv": "id,text\n1,NA\n2,007\n",
    "windows.CSV": "\ufeffid,text\r\n1,NA\r\n2,007",
    "old-mac.csv": "id,text\r1,NA\r2,007\r",
    "semicolons.csv": "id;text\n1,5;NA\n2,5;007\n",
    "tabs.csv": "id\ttext\n1\tNA\n2\t007\n",
    "pipes.txt": "id|text\n1|NA\n2|007\n",
    "declared.csv": "sep=^\nid^text\n1^NA\n2^007\n",
    "all-quoted.csv": '"id","text"\n"1","NA"\n"2","007"\n',
    "all-quoted.tsv": '"id"\t"text"\n"1"\t"NA"\n"2"\t"007"\n',
    "spaced.csv": 'id, text\n1, "NA"\n2, 007\n',
    "title.csv": "Text\nExported on Monday\n\nid;text\n1;NA\n2;007\n",
    "padded-title.csv": "My texts,,\n,,\nid,text,\n1,NA,\n2,007,\n",
    "empty-rows.csv": "\nid,text\n,\n1,NA\n\n , \n2,007\n,\n",
    "trailing-delimiters.csv": "id,text\n1,NA,\n2,007,\n",
    "index.csv": ",text\n0,NA\n1,007\n",
    "joined.csv": "\ufeffid,text\n1,NA\n\ufeffid,text\n2,007\n",
    "one-column.csv": "text\nNA\n007\n",
    "packed.tsv.gz": gzip.compress(b"id\ttext\n1\tNA\n2\t007\n"),
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", AS_SAVED)
def test_a_table_is_read_however_it_was_saved(name, mapped):
    source = plait.Source(save(name, AS_SAVED[name]), map=(lambda row: {"text": row["text"]}) if mapped else None)
    assert column(source) == ["NA", "007"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("seed", range(12))
def test_whatever_a_csv_writer_wrote_comes_back(name, seed):
    rng = random.Random(seed)
    marks = rng.sample(['"', ",", ";", "\t", "|", "\n", "\r\n", " ", "\u2028", "'", "\\"], 4)
    texts = ["".join(rng.choices([*marks, "owl"], k=rng.randint(0, 6))) + "x" for _ in range(rng.randint(1, 30))]
    rows = [["text", "id"], *([text, "1"] for text in texts)]
    content = io.StringIO()
    csv.writer(content, delimiter="," if name == "a.csv" else "\t").writerows(row[: 1 + seed % 2] for row in rows)
    assert column(save(name, content.getvalue())) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ['"Owls," he said.', "plain", 'they "hunt"'],
        ['"never closed', "plain", "plain too"],
        ['"opened here', "swallowed", 'closed here"'],
        ['"a whole quotation"', 'and a "bare" one'],
    ],
)
def test_stray_quotes_in_a_tsv_file_lose_no_row_and_no_quote(texts):
    path = save("a.tsv", "".join(f"1\t{text}\n" for text in texts))
    assert column(plait.Source(path, columns=["label", "text"])) == texts


def test_quoting_overrides_the_rule():
    assert column(plait.Source(save("a.tsv", 'text\n"a"\n'), quoting=False)) == ['"a"']
    assert column(plait.Source(save("a.csv", 'text\n"a" b\n'), quoting=False)) == ['"a" b']
    assert column(plait.Source(save("b.tsv", 'text\n"a"\nb "c"\n'), quoting=True)) == ["a", 'b "c"']


def test_an_unclosed_quote_in_a_csv_file_names_the_line_where_it_opens():
    message = refusal(save("a.csv", 'text,id\n"a\nb",1\n"c,2\nd,3\n'))
    assert "a.csv, line 4" in message
    assert "quoting=False" in message


def test_ragged_rows_are_bad_records_with_their_true_lines():
    path = save("a.csv", 'Title\ntext,id\n"a\nb",1\nc,d,2\ne\nf,g,\nh,3\n')
    assert skipped(path) == [(number, f"a.csv, line {number + 4}", "wrong number of cells") for number in (1, 2, 3)]
    assert column(path, on_error="skip") == ["a\nb", "h"]


def test_headers_match_regardless_of_case_and_spaces_but_an_exact_one_wins():
    assert column(save("a.csv", " TEXT ,Source Id\na,7\n"), "source_id") == ["7"]
    assert column(save("b.csv", "Text,text\na,b\n")) == ["b"]


def test_a_duplicate_header_is_an_error_only_if_it_is_read():
    assert column(save("a.csv", "note,text,note\n1,a,2\n")) == ["a"]
    assert "2 columns have this name" in refusal(save("b.csv", "text,text\na,b\n"))
    assert "2 columns have this name" in refusal(save("c.csv", "Text,TEXT\na,b\n"))


def test_a_file_without_a_header_asks_for_columns_even_if_a_cell_looks_like_a_name():
    path = save("a.tsv", "owls\t1\ntext\t0\nrivers\t1\n")
    assert "name its 2 columns with columns=" in refusal(path)
    assert column(plait.Source(path, columns=["text", "label"])) == ["owls", "text", "rivers"]


def test_a_header_that_repeats_the_given_columns_is_no_record():
    assert column(plait.Source(save("a.csv", "Text;Label\na;1\n"), columns=["text", "label"])) == ["a"]


def test_the_wrong_number_of_columns_is_an_error():
    path = save("a.tsv", "a, b\t1\t2\nc\t1\t2\n")
    assert "but has 3" in refusal(plait.Source(path, columns=["text", "label"]))
    assert "but has 3" in refusal(plait.Source(path, columns=["text"]))
    assert "but has 2" in refusal(save("b.tsv", "text\na\t1\n"))


def test_a_misspelt_header_is_named():
    assert "The nearest to 'text' is 'txet'" in refusal(save("a.csv", "id,txet\n1,a\n"))


def test_commas_in_one_column_of_prose_are_not_delimiters():
    path = save("a.tsv", "text\nyes, owls\nno, rivers\n")
    assert column(path) == column(plait.Source(path, map=dict)) == ["yes, owls", "no, rivers"]


def test_a_text_file_may_hold_one_text_a_line():
    path = save("a.txt", '"Owls"\n\nyes, rivers\n')
    assert column(plait.Source(path, columns=["text"], quoting=False)) == ['"Owls"', "yes, rivers"]


def test_columns_are_refused_for_a_file_that_names_its_own():
    assert "rename=" in refusal(plait.Source(save("a.jsonl", '{"a": "b"}'), columns=["text"]))


@pytest.mark.parametrize(
    "options",
    [{"columns": "text"}, {"columns": ["a", "a"]}, {"encoding": "utf-9"}, {"quoting": csv.QUOTE_NONE}, {"map": "f"}],
)
def test_a_wrong_option_is_named_at_once(options):
    with pytest.raises(plait.SpecError, match=f"^{next(iter(options))} "):
        plait.Source("a.csv", **options)


def test_a_record_that_names_more_columns_than_the_header_is_still_a_record():
    path = save("a.csv", "text,gloss\nowl,bird\ntitle,text\ndog,pet\n")
    spec = plait.Spec({"row": plait.Text("{title}{text}", tokenizer(BERT), slots={"title": plait.Slot(optional=True)})})
    assert len(plait.prepare(path, spec)) == 3


@pytest.mark.parametrize("options", [{}, {"part_records": 1}])
def test_each_repeated_header_is_counted(options):
    path = save("a.csv", "text,n\ntext,n\na,1\ntext,n\nb,2\ntext,n\n")
    for source in (path, plait.Source(path, map=dict)):
        data = prepared(source, **options)
        assert len(data) == 2
        assert "repeats the header" in plait.inspect(data).to_text()


def test_a_repeated_header_is_known_in_any_case_and_refused_in_another_order():
    assert column(save("a.csv", "text,n\na,1\n Text ,N\nb,2\n")) == ["a", "b"]
    assert "line 3: this row is a header with the columns in another order" in refusal(
        save("b.csv", "text,n\na,1\nn,text\n2,b\n")
    )


def test_in_one_column_a_row_that_equals_the_header_may_be_a_record():
    assert skipped(save("a.csv", "text\na\ntext\nb\n")) == [(1, "a.csv, line 3", "repeated header")]
    assert column(plait.Source(save("b.csv", "a\ntext\nb\n"), columns=["text"])) == ["a", "text", "b"]


@pytest.mark.parametrize(
    "content",
    ["a,1\nb,0\ntext,n\nc,1\n", "a,\ntext,n\nb,\nc,1\n", "a\ntext\nb\n"],
    ids=["whole", "sparse", "one column"],
)
def test_records_above_a_header_are_no_title(content):
    spec = plait.Spec({"row": plait.Text("{text}", tokenizer(BERT))}, keep=["n"] if "," in content else [])
    with pytest.raises(plait.RecordError, match=r"line 1: .* may be a record"):
        plait.prepare(save("a.csv", content), spec)


def test_with_columns_a_header_that_was_sorted_into_the_table_is_left_out():
    assert column(plait.Source(save("a.csv", "a,1\ntext,n\nz,0\n"), columns=["text", "n"])) == ["a", "z"]


def test_with_columns_a_header_of_other_names_is_no_record():
    path = save("a.csv", "sentence,stars\nowls,1\nbats,0\n")
    assert "rename=" in refusal(plait.Source(path, columns=["text", "n"]))
    assert column(plait.Source(path, rename={"text": "sentence"})) == ["owls", "bats"]
