"""What there is to evaluate: a model, a checkpoint, or the starting model and checkpoints of a run."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

from abbel_cli.engines.chat import ChatFormat, load_chat
from abbel_cli.errors import UserError
from abbel_cli.hashing import same_weights
from abbel_cli.models.adapters import adapter_config
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.checkpoints import recorded_base
from abbel_cli.runs.folder import Run
from abbel_cli.settings.paths import relocated
from abbel_cli.settings.schema import TEMPLATE_DATE


@dataclass(frozen=True)
class Subject:
    name: str
    base: ModelSource
    adapter: ModelSource | None = None
    step: int | None = None
    start: ModelSource | None = None
    """For a checkpoint, its run's step 0."""

    @property
    def lora_rank(self) -> int:
        return adapter_config(self.adapter.folder)["r"] if self.adapter else 0

    @property
    def folder(self) -> Path:
        return (self.adapter or self.base).folder

    def chat(self, today: date = TEMPLATE_DATE) -> ChatFormat:
        return load_chat(self.base.folder, self.name, today, self.adapter.folder if self.adapter else None)

    def fingerprint(self) -> str:
        """Also makes sure that the files are whole."""
        self.base.config  # noqa: B018
        return "+".join(part.fingerprint() for part in (self.base, self.adapter) if part)


def model_subject(name: str, revision: str | None = None) -> Subject:
    """Returns the model or the LoRA adapter that a hub name or a folder holds."""
    source = ModelSource.find(name, revision)
    run, step = Run.holding(source.folder)
    if run and step is not None:
        checkpoint = checkpoint_subject(run, step)
        return Subject(source.name, checkpoint.base, checkpoint.adapter, None, checkpoint.start)
    if not source.is_adapter:
        return Subject(source.name, source)
    config = adapter_config(source.folder)
    base = ModelSource.find(relocated(config["base_model_name_or_path"], source.folder), config.get("revision"))
    if (recorded := recorded_base(source.folder)) and not same_weights(recorded, base.fingerprint()):
        raise UserError(f"{base.name} is no longer the base model that {name} was trained on; restore that one.")
    return Subject(source.name, base, source)


def starting_model(run: Run) -> ModelSource:
    """Returns step 0, which is the warm start if there was one."""
    settings = run.settings()
    if settings["warm_start_steps"]:
        if not run.checkpoints.path(0).exists():
            raise UserError(f"{run.path} has no step 0; repeat its `abbel train` to finish the warm start.")
        return ModelSource.find(str(run.checkpoints.path(0)))
    source = ModelSource.find(settings["model"], settings["revision"])
    if not same_weights(run.fingerprint().models["model"], source.fingerprint()):
        raise UserError(f"The model {source.name} has changed since {run.path} began; restore it.")
    return source


def checkpoint_subject(run: Run, step: int) -> Subject:
    start, name, folder = starting_model(run), run.settings()["model"], run.checkpoints.path(step)
    if step == 0:
        subject = Subject(name, start, None, 0, start)
        if not folder.exists() and recorded_template(run) not in (None, subject.chat().fingerprint):
            raise UserError(f"The chat template or tokenizer of {name} has changed since {run.path} began; restore it.")
        return subject
    if not folder.exists():
        known = ", ".join(map(str, sorted({0, *run.checkpoints.steps()})))
        raise UserError(f"{run.path} has no step {step}; it has {known}.")
    saved = ModelSource.find(str(folder))
    if not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        raise UserError(f"The checkpoint {folder} is half-written; copy it again.")
    if recorded := recorded_base(folder):
        fits = same_weights(recorded, start.fingerprint())
    elif saved.is_adapter:
        fits = adapter_config(folder)["base_model_name_or_path"] == start.name
    else:
        fits = saved.architecture == start.architecture
    if not fits:
        raise UserError(
            f"The checkpoint {folder} belongs to another base model than its run; evaluate it with --model."
        )
    return Subject(name, start, saved, step, start) if saved.is_adapter else Subject(name, saved, None, step, start)


def recorded_template(run: Run) -> str | None:
    """Returns the hash of a run's chat template. Format version 1 has the template in its checkpoints only."""
    latest = run.checkpoints.path(run.checkpoints.latest)
    if (template := run.fingerprint().template) or not (latest / "tokenizer_config.json").exists():
        return template
    return load_chat(latest, run.name).fingerprint
