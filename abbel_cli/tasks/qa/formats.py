"""Questions from the rows of QA datasets, in each of their public formats."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abbel_cli.tasks.aliases import read_aliases
from abbel_cli.util.errors import UserError
from abbel_cli.util.readers import Record

_ANSWER_COLUMNS = ("golden_answers", "answers", "answer", "aliases")
_KNOWN_SOURCES = {
    r"hotpot(qa)?": "hotpotqa",
    r"2wiki(multihopqa)?": "2wikimultihopqa",
    r"nq|natural_questions": "nq",
    "musique": "musique",
    "triviaqa": "triviaqa",
    "popqa": "popqa",
    "bamboogle": "bamboogle",
}
_HELD_OUT = {"test": "test", "dev": "test", "validation": "validation", "valid": "validation", "val": "validation"}
_AFTER_INSTRUCTIONS = re.compile(r".*\b(?:following questions|Questions?):(.+)", re.DOTALL)


@dataclass(frozen=True)
class Paragraph:
    title: str
    text: str
    gold: bool = False


@dataclass
class Question:
    id: str
    source: str
    text: str
    aliases: list[str]
    paragraphs: list[Paragraph] = field(default_factory=list)
    held_for: str | None = None
    """`test` or `validation`, if its dataset or the user has set it aside."""

    def row(self) -> Record:
        """Returns it as a prepared folder stores it. `gold` holds the titles of the passages that answer it."""
        gold = list(dict.fromkeys(" ".join(p.title.split()) for p in self.paragraphs if p.gold))
        return {"id": self.id, "data_source": self.source, "question": self.text, "answers": self.aliases, "gold": gold}


def source_of(path: Path) -> str:
    """Returns a dataset's name, from its file's or, for a name such as dev.jsonl, from its folder's."""
    stem = path.name.partition(".")[0]
    name = _slug(path.resolve().parent.name if stem.lower() in ("train", "dev", "validation", "test") else stem)
    return next((known for sign, known in _KNOWN_SOURCES.items() if re.search(f"(^|_)({sign})(_|$)", name)), name)


def _slug(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")[:40] or "questions"


def questions_in(where: str, row: Record, source: str, number: int) -> Iterator[Question]:
    """Yields a row's question; several for a row of MEM1, and none for an unanswerable one of MuSiQue."""
    row = {name.lower(): value for name, value in row.items()}
    source = _slug(str(row.get("data_source") or source))
    name = next((str(row[key]) for key in ("id", "_id") if row.get(key) not in (None, "")), f"{source}-{number}")
    try:
        split = row.get("split") or (row.get("extra_info") or {}).get("split")
        held_for = _HELD_OUT.get(str(split).strip().lower())
        if "reward_model" in row and "question" not in row:
            for place, (text, aliases) in enumerate(_merged(where, row)):
                yield Question(
                    f"{name}-{place}", source, _text(where, text), read_aliases(aliases, "target", where), [], held_for
                )
        elif row.get("answerable") is not False:
            column = next((column for column in _ANSWER_COLUMNS if row.get(column) is not None), None)
            if "question" not in row or not any(column in row for column in _ANSWER_COLUMNS):
                raise UserError(
                    f"{where} needs the columns `question` and `answer`, but has {str(list(row))[:120]}; "
                    "rename them, and in a table put their names on the first line."
                )
            aliases = read_aliases(row.get(column or ""), column or "answer", where)
            if row.get("answer_aliases") not in (None, "", "[]", []):
                aliases = list(dict.fromkeys(aliases + read_aliases(row["answer_aliases"], "answer_aliases", where)))
            paragraphs = list(_paragraphs({**(meta if isinstance(meta := row.get("metadata"), dict) else {}), **row}))
            yield Question(name, source, _text(where, row["question"]), aliases, paragraphs, held_for)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{where} is not in its dataset's format ({type(error).__name__}: {error}); correct or remove it."
        ) from None


def _text(where: str, question: Any) -> str:
    if not isinstance(question, str) or not question.strip():
        raise UserError(f"{where} has no question; write one as text, or remove the row.")
    question.encode()
    text = " ".join(question.split())
    return text if text.endswith(("?", "？")) else f"{text}?"


def _merged(where: str, row: Record) -> Iterator[tuple[str, list[Any]]]:
    """Takes apart a prompt of MEM1 or Search-R1, which bake the questions in after the instructions."""
    targets = row["reward_model"]["ground_truth"]["target"]
    targets = targets if all(isinstance(target, list) for target in targets) else [targets]
    asked = _AFTER_INSTRUCTIONS.match(row["prompt"][-1]["content"])
    texts = [] if not asked else [asked[1]] if len(targets) == 1 else re.split(r"(?<=\?);", asked[1])
    if len(texts) != len(targets):
        raise UserError(
            f"{where} has {len(targets)} answers but {len(texts)} questions at the end of its prompt; "
            "convert the dataset that it was made from instead."
        )
    return zip((re.sub(r"\?\s+\?$", "?", text.strip()) for text in texts), targets)


def _paragraphs(row: Record) -> Iterator[Paragraph]:
    context, facts = row.get("context"), row.get("supporting_facts") or []
    if isinstance(context, Mapping):  # HotpotQA and 2Wiki as the hub stores them: by column.
        context = list(zip(context["title"], context.get("sentences") or context.get("content") or []))
    if isinstance(context, list) and all(isinstance(pair, list | tuple) for pair in context):
        gold = facts["title"] if isinstance(facts, Mapping) else [title for title, _ in facts]
        for title, sentences in context:
            yield Paragraph(title, " ".join(sentence.strip() for sentence in sentences), title in gold)
    for passage in row.get("ctxs") or []:
        yield Paragraph(passage["title"], passage["text"], bool(passage.get("isgold")))
    for passage in row.get("paragraphs") or []:
        yield Paragraph(passage["title"], passage["paragraph_text"], bool(passage.get("is_supporting")))
    for step in row.get("question_decomposition") or []:
        if passage := step.get("support_paragraph"):
            yield Paragraph(passage["title"], passage["paragraph_text"], True)
