"""`agent.json`: all that is needed, besides weights, to prompt a trained model as training did."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from abbel_cli.agent.memory import Exchange, Memory, TaskPrompt
from abbel_cli.core.components import COMPONENTS, settings_of
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.history import History, PastTurn
from abbel_cli.core.messages import ToolSchema
from abbel_cli.core.prompts import Grammar, action_of
from abbel_cli.core.records import NO_CALL
from abbel_cli.core.settings import PlaySettings
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import read_manifest, write_text
from abbel_cli.util.plugins import anchored
from abbel_cli.util.secrets import mask

SPEC_FILE = "agent.json"
FORMAT = 2
MEMORY_SETTINGS = {
    *("mode", "prompts", "temperature", "max_reply_tokens", "max_prompt_tokens", "max_observation_tokens"),
    *("keep_reasoning", "reasoning_budget", "thinking", "template_arguments", "template_date"),
    *("belief_every", "belief_source", "belief_model", "max_belief_tokens"),
}
"""With the mode's own, the only settings that such a file can give. It may be someone else's."""


class AgentSpec(BaseModel):
    """By default, that of an outside agent, whose requests say all."""

    format: int = FORMAT
    settings: dict[str, Any] = {}
    instructions: str = ""
    action_format: str = ""
    native: bool = True
    tools: list[ToolSchema] = []
    action_tags: tuple[str, ...] = ()
    """With none, a whole reply is the action."""
    tool_tags: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any], prompt: TaskPrompt, grammar: Grammar) -> Self:
        tags = Grammar(()) if prompt.native else grammar
        return cls(
            settings=_of_memory(settings, str(settings["mode"])),
            instructions=prompt.instructions,
            action_format=prompt.action_format,
            native=prompt.native,
            tools=list(prompt.tools),
            action_tags=tags.tags,
            tool_tags=tuple(tags.calls),
        )

    @classmethod
    def read(cls, place: Path) -> Self:
        """Reads that of an export, a run or a checkpoint. A run of format version 1 has only its settings to give."""
        folder = home_of(place)
        try:
            if (folder / SPEC_FILE).exists():
                return cls.model_validate(read_manifest(folder / SPEC_FILE, FORMAT))
            if (folder / "run.json").exists():
                settings = read_manifest(folder / "run.json", FORMAT)["settings"]
                kept = settings if ":" in settings["mode"] else _of_memory(settings, settings["mode"])
                return cls(settings=kept, native=False)
        except (ValidationError, KeyError):
            raise UserError(f"The settings in {folder} are damaged; copy it again.") from None
        raise UserError(f"{place} is no run, and no export with an {SPEC_FILE}; name one, or export the run again.")

    @property
    def is_complete(self) -> bool:
        return self.native or bool(self.action_tags)

    def write(self, folder: Path) -> None:
        write_text(folder / SPEC_FILE, mask(self.model_dump_json(indent=2)))

    def values(self, place: Path, overrides: Mapping[str, Any], trust_code: bool) -> dict[str, Any]:
        """Returns its settings under the overrides. A mode that only the file names is loaded only if it is trusted."""
        mode = str(overrides.get("mode") or self.settings.get("mode", "abbel"))
        if ":" in mode and "mode" not in overrides:
            if not trust_code:
                raise UserError(f"{place} names the code {mode}; pass --trust-code to run it.")
            mode = anchored(mode, home_of(place))
        return {**_of_memory(self.settings, mode), **overrides, "mode": mode}

    def task_prompt(self, history: History) -> TaskPrompt:
        instructions, action_format = history.instructions or self.instructions, self.action_format
        native = self.native or bool(history.tools)
        return TaskPrompt(
            mask(instructions), mask(history.task), "" if native else action_format, history.tools, native
        )

    def record(self, memory: Memory, turn: PastTurn, counter: TokenCounter) -> None:
        """Gives the memory a turn, as the episode loop would have."""
        reply = turn._replace(text=mask(turn.text)).reply
        is_tagged = bool(self.action_tags) and not memory.task_prompt.native
        action = (
            memory.prompts.read(reply, Grammar(self.action_tags, self.tool_tags)) if is_tagged else action_of(reply)
        )
        limit = memory.settings.max_observation_tokens
        remark, *results = (counter.clip(mask(text), limit, NO_CALL) for text in (turn.remark, *turn.results))
        memory.record(reply, Exchange.of(action, remark, results, is_tagged and len(self.action_tags) > 1))


def home_of(place: Path) -> Path:
    """Returns the run that a checkpoint lies in; any other folder as it is."""
    folder = place.expanduser().resolve()
    return folder.parents[1] if folder.parent.name == "checkpoints" and not (folder / SPEC_FILE).exists() else folder


def counter_for(place: Path, settings: PlaySettings) -> TokenCounter | None:
    """Returns the tokenizer of a run or an export, if the settings count tokens."""
    counts = settings.memory.fits_budget or settings.max_belief_tokens or settings.max_observation_tokens
    saved = [*place.glob("tokenizer_config.json"), *sorted(place.glob("checkpoints/step_*/tokenizer_config.json"))]
    if not (counts and saved):
        return None
    from abbel_cli.engines.chat import load_chat

    return load_chat(saved[0].parent, place.name, settings.template_date)


def _of_memory(settings: Mapping[str, Any], mode: str) -> dict[str, Any]:
    own = settings_of("mode", mode).model_fields if ":" in mode or mode in COMPONENTS["mode"] else {}
    return {name: value for name, value in settings.items() if name in MEMORY_SETTINGS or name in own}
