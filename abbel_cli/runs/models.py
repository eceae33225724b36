"""A model, a checkpoint or a run's starting model, found and checked for evaluation or for export."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import torch

from abbel_cli.core.settings import TEMPLATE_DATE
from abbel_cli.engines.chat import ChatFormat, load_chat
from abbel_cli.models.adapters import adapter_config, save_merged
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.checkpoints import recorded_base
from abbel_cli.runs.folder import Run
from abbel_cli.runs.paths import relocated
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import atomic_write, exclusive
from abbel_cli.util.hashing import same_weights


@dataclass(frozen=True)
class ModelUnderTest:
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
        """Returns the hashes of the weights, and makes sure that the files are whole."""
        self.base.config  # noqa: B018
        return "+".join(part.fingerprint() for part in (self.base, self.adapter) if part)


def find_model(name: str, revision: str | None = None) -> ModelUnderTest:
    """Returns the model or the LoRA adapter that a hub name or a folder holds."""
    source = ModelSource.find(name, revision)
    run, step = Run.holding(source.folder)
    if run and step is not None:
        checkpoint = find_checkpoint(run, step)
        return ModelUnderTest(source.name, checkpoint.base, checkpoint.adapter, None, checkpoint.start)
    if not source.is_adapter:
        return ModelUnderTest(source.name, source)
    config = adapter_config(source.folder)
    base = ModelSource.find(relocated(config["base_model_name_or_path"], source.folder), config.get("revision"))
    if (recorded := recorded_base(source.folder)) and not same_weights(recorded, base.fingerprint()):
        raise UserError(f"{base.name} is no longer the base model that {name} was trained on; restore that one.")
    return ModelUnderTest(source.name, base, source)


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


def find_checkpoint(run: Run, step: int) -> ModelUnderTest:
    start, name, folder = starting_model(run), run.settings()["model"], run.checkpoints.path(step)
    if step == 0:
        subject = ModelUnderTest(name, start, None, 0, start)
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
    return (
        ModelUnderTest(name, start, saved, step, start)
        if saved.is_adapter
        else ModelUnderTest(name, saved, None, step, start)
    )


def recorded_template(run: Run) -> str | None:
    """Returns the hash of a run's chat template. Format version 1 has the template in its checkpoints only."""
    latest = run.checkpoints.path(run.checkpoints.latest)
    if (template := run.fingerprint().template) or not (latest / "tokenizer_config.json").exists():
        return template
    return load_chat(latest, run.name).fingerprint


def export(checkpoint: Path, out: Path, bf16: bool = False) -> str:
    """Writes a checkpoint, or a run's latest, as a plain model. Returns a sentence that says what was taken."""
    if not checkpoint.is_dir():
        raise UserError(f"There is no folder {checkpoint}; name a run or one of its checkpoints.")
    run = Run(checkpoint)
    subject = find_checkpoint(run, run.checkpoints.latest) if run.exists else find_model(str(checkpoint))
    subject.fingerprint()
    with exclusive(out.resolve()):
        if out.exists():
            raise UserError(f"{out} already exists; pass a new folder as --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as draft:
            adapter = subject.adapter.folder if subject.adapter else None
            save_merged(subject.base, adapter, draft, torch.bfloat16 if bf16 else torch.float32)
            subject.chat().tokenizer.save_pretrained(draft)
    if not run.exists:
        return f"Wrote {checkpoint} to {out}."
    best = Run.holding(run.path / "best")[1]
    other = (
        f" The best validated is step {best}: export {checkpoint / 'best'} for that."
        if best not in (None, subject.step)
        else ""
    )
    return f"Wrote step {subject.step}, the latest of {checkpoint}, to {out}.{other}"
