"""Measure `Pair.decide` on a folder of labelled files, beside plain ways to ask the same question.

    python tests/benchmarks/decision_accuracy.py FOLDER [--model NAME]

FOLDER holds pictures, .txt files and labels.jsonl, which has a line for each question:

    {"file": "7.jpg", "task": "kind", "answer": "cat",
     "field": {"type": "enum", "choices": ["cat", "dog"], "description": "Which animal is it?"}}
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from string import ascii_uppercase as LETTERS

import numpy as np
import typer

import mlx_vischat as vc
from mlx_vischat.decision.request import parse_schema
from mlx_vischat.engine.requests import Query, QueryTree, ScoreRequest
from mlx_vischat.prompt.layout import shared_length
from mlx_vischat.text.message import Message


def plain_forms(field):
    """{name: (question, a reply for each value)}."""
    question, labels = field.description, field.labels
    if field.kind == "boolean":
        return {"yes or no": (f"{question} Answer Yes or No.", ["Yes", "No"])}
    words = [label[0].upper() + label[1:] for label in labels]
    forms = {"one of": (f"{question} Answer with one of: {', '.join(labels)}.", words)}
    if len(labels) <= len(LETTERS):
        lines = "".join(f"\n{LETTERS[i]}. {label}" for i, label in enumerate(labels))
        forms["letter"] = (f"{question}{lines}\nAnswer with the letter.", LETTERS[: len(labels)])
    if field.is_numeric:
        forms["number"] = (f"{question} Answer with a number.", labels)
    return forms


def plain_answers(pair, content, fields):
    """{(task, form): value}, by the likeliest of the replies' first differing tokens."""

    def parts(question, reply):
        text = [f"{content}\n{question}"] if isinstance(content, str) else [content, question]
        return pair.model.prompter.render([Message("user", text)], opening=reply)

    tails = {
        (field, name): [parts(question, reply)[-1] for reply in replies]
        for field in fields
        for name, (question, replies) in plain_forms(field).items()
    }
    *head, last = parts("A", "")
    start = min(shared_length(last, replies[0]) for replies in tails.values())
    queries = {}
    for key, replies in tails.items():
        end = shared_length(min(replies), max(replies))
        queries[key] = Query(tuple(replies[0][start:end]), tuple(one[end] for one in replies))
    request = ScoreRequest([], lambda _: [*head, last[:start]], QueryTree(queries.values()))
    ((_, scored),) = pair.model.create_engine().map(lambda one: one, [request])
    return {
        (field.name, name): field.value(int(scored.scores[query].argmax()))
        for (field, name), query in queries.items()
    }


def content_of(pair, path, soft_tokens):
    if path.suffix == ".txt":
        return path.read_text("utf-8")
    if soft_tokens is None:
        return pair.embedder.encode_image(path)
    kept = soft_tokens / f"{path.name}.npz"
    if not kept.exists():
        pair.embedder.encode_image(path).save(kept)
    return vc.SoftTokens.load(kept)


def marks_of(pair, content, questions):
    """[task, form, whether its answer is right] for each way of asking each question."""
    schema = {task: question["field"] for task, question in questions.items()}
    given = (content, None) if isinstance(content, str) else ("", content)
    decision = pair.decide(schema, *given)["decision"]
    answers = {(task, "decide"): value for task, value in decision.items()}
    answers |= plain_answers(pair, content, parse_schema(schema))
    return [[*key, value == questions[key[0]]["answer"]] for key, value in answers.items()]


def json_lines(path):
    return map(json.loads, path.read_text("utf-8").splitlines())


def main(
    folder: Path,
    model: str | None = None,
    max_image_tokens: int = 64,
    soft_tokens: Path | None = None,
    progress: Path | None = None,
):
    """Print the percentage of right answers for each task and way of asking.

    --soft-tokens names a folder that keeps one model's encoded pictures for the next run.
    --progress names a file that keeps one run's marks, so that it can go on after a stop.
    """
    pair = vc.load(model, max_image_tokens=max_image_tokens)
    by_file, right = defaultdict(dict), defaultdict(lambda: defaultdict(list))
    for line in json_lines(folder / "labels.jsonl"):
        by_file[line["file"]][line["task"]] = line
    marked = dict(json_lines(progress)) if progress and progress.exists() else {}
    for done, (name, questions) in enumerate(by_file.items(), 1):
        if name not in marked:
            content = content_of(pair, folder / name, soft_tokens)
            marked[name] = marks_of(pair, content, questions)
            if progress:
                with progress.open("a", encoding="utf-8") as file:
                    print(json.dumps([name, marked[name]]), file=file)
        for task, form, mark in marked[name]:
            right[task][form].append(mark)
        print(f"{done} of {len(by_file)}", end="\r", file=sys.stderr)
    for task, forms in right.items():
        shares = ", ".join(f"{form} {100 * np.mean(marks):.1f}" for form, marks in forms.items())
        print(f"{task} ({len(forms['decide'])}): {shares}")


if __name__ == "__main__":
    typer.run(main)
