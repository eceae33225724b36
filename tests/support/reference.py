"""Writes the tables of docs/commands.md from the commands themselves: `python -m tests.support.reference`."""

from pathlib import Path

import typer

from abbel_cli.cli import COMMANDS, build_command
from abbel_cli.core.components import with_components
from abbel_cli.core.settings import EvalSettings, PlaySettings, TrainSettings

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
MARK = "<!-- The rest is written by `python -m tests.support.reference`. -->\n"
_EXPLAINED_ABOVE = {"json", "as_json", "trust_code", "help"}


def _commands():
    for name in COMMANDS:
        if name != "sweep-eval":
            command = typer.main.get_command(build_command(name, []))
            own = getattr(command, "commands", None) or {"": command}
            yield from ((f"{name} {part}".strip(), one) for part, one in own.items())


def _table(parameters):
    rows = []
    for one in parameters:
        text = (one.help or "").replace("\\[", "[").replace("[default: ", "Default: `").replace("]", "`.")
        if one.default not in (None, False):
            text += f" Default: `{one.default}`."
        name = one.opts[0] if one.opts[0].startswith("-") else one.name.upper()
        rows.append(f"| `{name}` | {text.replace('|', '/')} |\n")
    return f"| Option | Meaning |\n|---|---|\n{''.join(rows)}\n" if rows else ""


def page():
    commands, parts = dict(_commands()), []
    shared = {"train": PlaySettings, "eval": PlaySettings, "play": EvalSettings, "frontier-eval": EvalSettings}
    shared["study"] = with_components(TrainSettings)
    for name, command in commands.items():
        hidden = _EXPLAINED_ABOVE | set(shared[name].model_fields if name in shared else ())
        hidden |= set(EvalSettings.model_fields) if name == "study" else set()
        hidden -= {"model", "mode"} if name == "frontier-eval" else set()
        same_as = commands["retriever up"].params if name == "serve-retriever" else ()
        hidden |= {one.name for one in same_as}
        also = " It takes the options of `retriever up`." if same_as else ""
        also += " It takes the settings of `train` and `eval` too." if name == "study" else ""
        parts.append(f"## abbel {name}\n\n{command.help}{also}\n\n")
        parts.append(_table(one for one in command.params if one.name not in hidden))
    common = _table(one for one in commands["train"].params if one.name in PlaySettings.model_fields)
    parts.append(
        f"## Shared settings\n\nThese belong to `train`, `eval`, `play` and `frontier-eval` alike.\n\n{common}"
    )
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "".join(parts).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
