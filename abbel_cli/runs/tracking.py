"""Weights & Biases, when asked for. Its failure costs the logging and nothing else."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from abbel_cli.core.records import Episode
from abbel_cli.util.errors import first_line
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask

_SAMPLES = 4


class Tracker:
    """Does nothing without a `project`. Equal `run_id`s continue one wandb run."""

    def __init__(
        self, project: str | None, run_id: str, folder: Path, name: str, config: Mapping[str, Any], progress: Progress
    ) -> None:
        self.progress = progress
        self._run: Any = None
        if project:
            with self._surviving():
                import wandb

                settings = wandb.Settings(console="off", quiet=True, login_timeout=1, init_timeout=60)
                self._run = wandb.init(
                    project=project,
                    id=run_id,
                    resume="allow",
                    name=name,
                    dir=folder,
                    config=dict(config),
                    settings=settings,
                )
                # Steps after the last checkpoint are logged again on resuming, which wandb's own counter would refuse.
                self._run.define_metric("*", step_metric="step")

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if self._run:
            with self._surviving():
                self._run.finish(exit_code=int(error is not None))

    def log_step(self, metrics: Mapping[str, Any], samples: Sequence[Episode]) -> None:
        rows = [
            {"group": episode.group, "reward": episode.reward, "turn": number, **turn.model_dump(include=_SHOWN)}
            for episode in samples[:_SAMPLES]
            for number, turn in enumerate(episode.turns, 1)
        ]
        self._log({name: value for name, value in metrics.items() if value is not None}, "transcripts", rows)

    def log_summary(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Logs each row against its step, under a key made of whatever else tells it from the others."""
        self._log({}, "evaluation", rows)
        facts = dict.fromkeys(name for row in rows for name in takewhile(lambda name: name != "episodes", row))
        differing = [name for name in facts if name != "step" and len({str(row.get(name)) for row in rows}) > 1]
        for row in rows:
            key = "".join(f"{name}={str(row.get(name)).replace('/', '_')}/" for name in differing)
            figures = {f"eval/{key}{name}": value for name, value in row.items() if isinstance(value, int | float)}
            self._log({**figures, "step": row["step"] or 0}, "", [])

    def _log(self, figures: Mapping[str, Any], title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if self._run:
            with self._surviving():
                import wandb

                columns = list(dict.fromkeys(name for row in rows for name in row))
                data = json.loads(mask(json.dumps([[row.get(name) for name in columns] for row in rows])))
                table = wandb.Table(columns=columns, data=data)
                self._run.log({**figures, **({title: table} if rows else {})})

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            self.progress.note(f"wandb failed ({first_line(error)}); going on without it.")


_SHOWN = {"action", "observation", "belief"}
