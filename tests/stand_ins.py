"""Small files under the names of the public ones that the manual reads, in their layouts, from the built-in sample."""

import gzip
import json
from importlib.resources import files

from support import write_jsonl

SEARCH = {"name": "search", "description": "Find a passage", "parameters": {"type": "object", "properties": {}}}


def write_stand_ins(folder):
    sample = (files("plait") / "_sample" / "retrieval.jsonl").read_text(encoding="utf-8")
    records = list(map(json.loads, sample.splitlines()))
    pairs = [(record["query"], record["pos"][0]) for record in records]
    layouts = {
        "train.jsonl": records,
        "flag_msmarco.jsonl": records,
        "nq_open_oracle.jsonl": [{"question": query, "ctxs": [{"title": "", "text": text}]} for query, text in pairs],
        "alpaca.json": [{"instruction": query, "input": "", "output": text} for query, text in pairs],
        "fastchat_dummy_conversation.json": [chat(("human", query), ("gpt", text)) for query, text in pairs],
        "glaive_toolcall.json": [tool_chat(query, text) for query, text in pairs],
    }
    documents = [{"text": text} for _, text in pairs]
    layouts |= {"web/0.jsonl": documents, "web/1.jsonl": documents[::-1], "books.jsonl": documents}
    (folder / "web").mkdir()
    (folder / "code.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "print(1)"}).encode()))
    for name, rows in layouts.items():
        write_jsonl(folder / name, rows)
    lines = [f"{number % 2}\t{number}\t{number}\t{query}\t{text}\n" for number, (query, text) in enumerate(pairs)]
    (folder / "mrpc_train.tsv").write_text("".join(lines), encoding="utf-8")


def chat(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


def tool_chat(query, text):
    call = json.dumps({"name": "search", "arguments": {"query": query}})
    turns = chat(("human", query), ("function_call", call), ("observation", text), ("gpt", text))
    return turns | {"tools": json.dumps([SEARCH])}
