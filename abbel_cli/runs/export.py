"""Writing a checkpoint as a plain model, with its adapter merged in."""

from pathlib import Path

import torch

from abbel_cli.data.cache import one_at_a_time
from abbel_cli.errors import UserError
from abbel_cli.evaluation.subjects import checkpoint_subject, model_subject
from abbel_cli.files import published
from abbel_cli.models.saving import save_merged
from abbel_cli.runs.folder import Run


def export(checkpoint: Path, out: Path, bf16: bool = False) -> str:
    """Writes a checkpoint, or a run's latest, as a plain model. Returns a sentence that says what was taken."""
    if not checkpoint.is_dir():
        raise UserError(f"There is no folder {checkpoint}; name a run or one of its checkpoints.")
    run = Run(checkpoint)
    subject = checkpoint_subject(run, run.checkpoints.latest) if run.exists else model_subject(str(checkpoint))
    subject.fingerprint()
    with one_at_a_time(out.resolve()):
        if out.exists():
            raise UserError(f"{out} already exists; pass a new folder as --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with published(out) as draft:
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
