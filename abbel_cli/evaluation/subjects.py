"""What there is to evaluate: a model, a checkpoint, or the starting model and checkpoints of a run."""

from dataclasses import dataclass

from abbel_cli.errors import UserError
from abbel_cli.models.adapters import adapter_config
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.folder import Run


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

    def fingerprint(self) -> str:
        """Also makes sure that the files are whole."""
        self.base.config  # noqa: B018
        return "+".join(part.fingerprint() for part in (self.base, self.adapter) if part)


def model_subject(name: str, revision: str | None = None) -> Subject:
    """A hub name or a folder, holding a model or a LoRA adapter."""
    source = ModelSource.find(name, revision)
    run, step = Run.holding(source.folder)
    if run and step is not None:
        checkpoint = checkpoint_subject(run, step)
        return Subject(source.name, checkpoint.base, checkpoint.adapter, None, checkpoint.start)
    if not source.is_adapter:
        return Subject(source.name, source)
    config = adapter_config(source.folder)
    return Subject(source.name, ModelSource.find(config["base_model_name_or_path"], config.get("revision")), source)


def starting_model(run: Run) -> ModelSource:
    """Step 0: the warm start, if there was one."""
    info = run.info()
    if info["settings"]["warm_start_steps"]:
        if not run.checkpoints.path(0).exists():
            raise UserError(f"{run.path} has no step 0; repeat its `abbel train` to finish the warm start.")
        return ModelSource.find(str(run.checkpoints.path(0)))
    source = ModelSource.find(info["settings"]["model"], info["settings"]["revision"])
    if source.fingerprint() != info["model"]:
        raise UserError(f"The model {source.name} has changed since {run.path} began; restore it.")
    return source


def checkpoint_subject(run: Run, step: int) -> Subject:
    start, settings, folder = starting_model(run), run.info()["settings"], run.checkpoints.path(step)
    if step == 0:
        return Subject(settings["model"], start, None, 0, start)
    if not folder.exists():
        known = ", ".join(map(str, sorted({0, *run.checkpoints.steps()})))
        raise UserError(f"{run.path} has no step {step}; it has {known}.")
    saved = ModelSource.find(str(folder))
    if not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        raise UserError(f"The checkpoint {folder} is half-written; copy it again.")
    if saved.is_adapter:
        fits = adapter_config(folder)["base_model_name_or_path"] == start.name
    else:
        fits = saved.architecture == start.architecture
    # A run may have moved since its adapters recorded their base, so a checkpoint's own record comes first.
    recorded = run.checkpoints.base(step)
    if not (recorded == start.fingerprint() if recorded else fits):
        raise UserError(
            f"The checkpoint {folder} belongs to another base model than its run; evaluate it with --model."
        )
    return Subject(
        settings["model"], start if saved.is_adapter else saved, saved if saved.is_adapter else None, step, start
    )
