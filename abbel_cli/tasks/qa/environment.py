"""Multi-objective question answering: several unrelated questions in one episode, answered by searching."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from pydantic import Field, field_validator, model_validator

from abbel_cli import Clients, Environment, Game, Progress, Split, Task, UserError, derive_seed
from abbel_cli.core.settings import PAPER_SETTINGS
from abbel_cli.retrieval.base import MAX_TOPK, AbsolutePath, IndexSettings, Retriever
from abbel_cli.tasks.qa.data import Questions, load_questions
from abbel_cli.tasks.qa.game import Quiz, TaughtQuiz

MAX_OBJECTIVES = 256

_RETRIEVERS: WeakKeyDictionary[Clients, dict[object, Retriever]] = WeakKeyDictionary()
"""A job evaluates each number of objectives as an environment of its own. They share one index."""


class QA(Environment):
    """Answer several questions at once by searching a corpus."""

    class Settings(Environment.Settings, IndexSettings):
        data: AbsolutePath | None = Field(None, description="A prepared folder, or a file of questions.")
        objectives: int | tuple[int, ...] = Field(
            2, description="Questions in a task. Of a list such as 1,2,4, eval gives each a row and train mixes them."
        )
        max_turns: int | None = Field(None, ge=1, description="Actions in an episode; 6, or 20 for over 4 questions.")
        topk: int = Field(3, ge=1, le=MAX_TOPK, description="Passages that a search shows.")
        retriever_url: str | None = Field(None, description="A retrieval server; without one, --corpus is searched.")
        retriever_key_env: str | None = Field(None, description="The environment variable with that server's token.")

        @field_validator("objectives", mode="before")
        @classmethod
        def _counts(cls, given: Any) -> int | tuple[int, ...]:
            parts = given if isinstance(given, list | tuple) else str(given).split(",")
            texts = [str(part).strip() for part in parts]
            if not texts or not all(text.isdecimal() and 1 <= int(text) <= MAX_OBJECTIVES for text in texts):
                raise ValueError(f"give whole numbers from 1 to {MAX_OBJECTIVES}, as in 2 or 1,2,4")
            counts = tuple(dict.fromkeys(map(int, texts)))
            return counts if len(counts) > 1 else counts[0]

        @model_validator(mode="after")
        def _one_retriever(self) -> Self:
            local = [name for name in ("corpus", "index", "method", "encoder", "compression") if getattr(self, name)]
            if self.retriever_url and local:
                raise ValueError(
                    f"--retriever-url and --{local[0]} each say what to search; drop one, or set it to null"
                )
            return self

        @property
        def counts(self) -> tuple[int, ...]:
            return (self.objectives,) if isinstance(self.objectives, int) else self.objectives

    settings: Settings
    retriever: Retriever
    defaults = {**PAPER_SETTINGS, "max_observation_tokens": 1000}
    _progress = Progress()
    _searched: Sequence[Path] = ()

    @classmethod
    def variants(cls, settings: Settings) -> Sequence[Mapping[str, Any]]:
        return [{"objectives": count} for count in settings.counts]

    @cached_property
    def questions(self) -> Questions:
        if self.settings.data is None:
            raise UserError("qa needs questions; pass --data with a file of them, or run `abbel prepare-data qa`.")
        return load_questions(self.settings.data, self._progress)

    async def open(self, clients: Clients) -> None:
        self._progress, settings = clients.progress, self.settings
        questions, shared = self.questions, _RETRIEVERS.setdefault(clients, {})
        for count in settings.counts:
            train, test = (questions.task_count(split, count) for split in ("train", "test"))
            clients.progress.note(
                f"With --objectives {count}, the data make {train:,} training and {test:,} test tasks."
            )
        if url := settings.retriever_url:
            from abbel_cli.retrieval.client import RetrieverClient

            if (key := (url, settings.retriever_key_env)) not in shared:
                shared[key] = client = await clients.enter_async_context(RetrieverClient(*key))
                await client.search_once("ready", settings.topk)
            self.retriever = shared[key]
            return
        from abbel_cli.retrieval.corpus import corpus_file
        from abbel_cli.retrieval.indexes import find_or_build
        from abbel_cli.retrieval.searcher import Searcher

        values = {name: getattr(settings, name) for name in IndexSettings.model_fields}
        local = IndexSettings(**values | {"corpus": settings.corpus or questions.corpus(needed=not settings.index)})
        if local not in shared:
            shared[local] = Searcher(find_or_build(local, clients.progress).load(clients.progress))
        self.retriever, self._searched = shared[local], [corpus_file(local.corpus)] if local.corpus else []

    def tasks(self, split: Split) -> Sequence[Task]:
        return [task for count in self.settings.counts for task in self.questions.tasks(split, count, 0)]

    def draw(self, split: Split, index: int, seed: int) -> Task:
        """Draws a task. Each pass of training groups the questions anew; tests repeat their groups, so none overlap."""
        index, which = divmod(index, len(self.settings.counts))
        count = self.settings.counts[which]
        if not (size := self.questions.task_count(split, count)):
            raise UserError(
                f"No source in {self.settings.data} has {count} {split} question{'s' * (count > 1)}; "
                "lower --objectives, or prepare data with more in that split."
            )
        epoch, place = divmod(index, size)
        return self.questions.tasks(split, count, derive_seed(seed, split, 0 if split == "test" else epoch))[place]

    def start(self, task: Task, rng: random.Random) -> Game:
        turns = self.settings.max_turns or (6 if len(task["questions"]) <= 4 else 20)
        taught = any(task["gold"]) or self.questions.task_count("warm-start", len(task["questions"]))
        return (TaughtQuiz if taught else Quiz)(task, self.retriever, turns, self.settings.topk)

    def idle_settings(self) -> Mapping[str, str]:
        probes = (
            {"nprobe": "a compressed dense index"}
            if self.settings.retriever_url or not (self.settings.compression or self.settings.index)
            else {}
        )
        return {**super().idle_settings(), **probes}

    def data_files(self) -> Sequence[Path]:
        source = [self.settings.data] if self.settings.data and self.settings.data.is_file() else []
        return [*self.questions.files, *self._searched, *source]
