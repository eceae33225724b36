"""An export that is enough to deploy: the weights, the agent's mode and prompts, and a model card."""

import shutil
from pathlib import Path

from abbel_cli.agent.spec import SPEC_FILE, AgentSpec, home_of
from abbel_cli.runs import models
from abbel_cli.runs.folder import Run
from abbel_cli.util.files import write_text
from abbel_cli.util.plugins import code_file
from abbel_cli.util.yaml_file import to_yaml

_CARD = """---
{header}---

# {name}

{base}, trained with abbel up to step {step} on `{env}` in the memory mode `{mode}`.

It expects the prompts in `{file}`, and may do badly with others. To give it those:

```sh
abbel serve {name}
```

In Python, `BeliefMemory.from_run` builds the same prompts for a server of your own.
"""


def export(checkpoint: Path, out: Path, bf16: bool = False) -> str:
    """Writes a checkpoint, or a run's latest. Returns what was taken, in words."""
    run = Run(home_of(checkpoint))
    spec = AgentSpec.read(run.path) if run.exists else None
    said = models.export(checkpoint, out, bf16)
    if spec is None:
        return f"{said} It lies in no run, so the export has no mode and no prompts."
    _with_own_code(spec, run, out).write(out)
    step = Run.holding(checkpoint)[1]
    write_text(out / "README.md", _model_card(run, spec, out.name, run.checkpoints.latest if step is None else step))
    if not spec.is_complete:
        said += " The run does not record its instructions and tags; to add them, repeat its `abbel train` first."
    return said


def _with_own_code(spec: AgentSpec, run: Run, out: Path) -> AgentSpec:
    """Copies the file of a user's mode, as the run has kept it, into the export."""
    file = code_file(mode := spec.settings["mode"])
    kept = [copy for copy in (run.path / "code").rglob("*.py") if file and copy.name == file.name]
    if not (file and len(kept) == 1 and kept[0].resolve().is_relative_to(run.path)):
        return spec
    shutil.copyfile(kept[0], out / file.name)
    return spec.model_copy(update={"settings": {**spec.settings, "mode": f"{file.name}:{mode.rpartition(':')[2]}"}})


def _model_card(run: Run, spec: AgentSpec, name: str, step: int) -> str:
    settings = run.settings()
    is_local = Path(base := settings["model"]).is_absolute()
    header = {"library_name": "transformers", "tags": ["abbel"], **({} if is_local else {"base_model": base})}
    env, mode = (str(setting).rpartition(":")[2] for setting in (settings["env"], spec.settings["mode"]))
    base = Path(base).name if is_local else base
    return _CARD.format(header=to_yaml(header), name=name, base=base, step=step, env=env, mode=mode, file=SPEC_FILE)
