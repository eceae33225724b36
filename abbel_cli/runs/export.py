"""Writing a checkpoint as a plain model, with its adapter merged in."""

from pathlib import Path

import torch

from abbel_cli.engines.chat import ChatFormat
from abbel_cli.errors import UserError
from abbel_cli.evaluation.subjects import checkpoint_subject, model_subject
from abbel_cli.files import published
from abbel_cli.models.adapters import read_adapter
from abbel_cli.runs.folder import Run
from abbel_cli.training.policy import save_model


def export(checkpoint: Path, out: Path, bf16: bool = False) -> None:
    """A run folder stands for its latest checkpoint. The merge is done in fp32, where small updates survive."""
    if out.exists():
        raise UserError(f"{out} already exists; pass a new folder as --out.")
    if not checkpoint.is_dir():
        raise UserError(f"There is no folder {checkpoint}; name a run or one of its checkpoints.")
    run = Run(checkpoint)
    subject = checkpoint_subject(run, run.checkpoints.latest) if run.exists else model_subject(str(checkpoint))
    subject.fingerprint()
    model = subject.base.load(torch.float32, torch.device("cpu")).requires_grad_(False)
    for name, (down, up) in read_adapter(subject.adapter.folder).items() if subject.adapter else ():
        model.get_submodule(name).weight.addmm_(up.float(), down.float())
    out.parent.mkdir(parents=True, exist_ok=True)
    with published(out) as draft:
        save_model(model.to(torch.bfloat16) if bf16 else model, draft)
        ChatFormat(subject.base.folder, subject.base.name).tokenizer.save_pretrained(draft)
