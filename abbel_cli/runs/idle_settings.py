"""Refuses a setting that the user gave, and that would have no effect."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel

from abbel_cli.core.components import COMPONENTS, WITH_SETTINGS, settings_of
from abbel_cli.core.settings import EvalSettings, PlaySettings, TrainSettings
from abbel_cli.grading.base import make_grader
from abbel_cli.util.errors import UserError

_GRADING = ("grader_weight", "pair_scaling", "grade_floor", "grade_ceiling", "grade_cutoff", "invalid_grade")
_LOCAL_MODEL = ("revision", "engine", "tensor_parallel", "precision", "compile", "template_date")


def idle_settings(settings: PlaySettings, uses_servers: bool = True) -> dict[str, str]:
    """Returns the settings that have no effect beside the others, each with what it needs."""
    needs: list[tuple[Iterable[str], object, str]] = [
        (("max_belief_tokens",), settings.writes_beliefs, "belief calls, as in --mode abbel"),
        (("belief_every",), settings.writes_beliefs and not settings.memory.fits_budget, "a mode such as abbel"),
        (("keep_reasoning",), settings.memory.keeps_history, "a mode that keeps the history"),
        (("call_limit",), not settings.max_calls, "no --max-calls"),
        (("revision",), not Path(settings.model or "?").expanduser().is_dir(), "a --model on the hub"),
        (("wandb_project",), settings.wandb, "--wandb"),
    ]
    if isinstance(settings, TrainSettings):
        needs += [
            (_GRADING, settings.grader, "a --grader"),
            (("belief_penalty",), settings.writes_beliefs or settings.memory.writes_inline, "a mode with beliefs"),
            (("warm_start_episodes", "warm_start_lr"), settings.warm_start_steps != 0, "--warm-start-steps"),
            (("lora_alpha",), settings.lora_rank != 0, "a --lora-rank above 0"),
            (("eval_episodes",), settings.eval_every, "--eval-every"),
            (("on_checkpoint_timeout",), settings.on_checkpoint, "--on-checkpoint"),
        ]
    if isinstance(settings, EvalSettings):
        needs += [
            (_LOCAL_MODEL, not settings.base_url, "a local model, not --base-url"),
            (("reasoning_effort", "api_key_env"), settings.base_url, "--base-url"),
            (
                ("max_cost", "prices", "request_timeout"),
                settings.base_url or uses_servers,
                "a server, as in --base-url",
            ),
        ]
    for kind in (kind for kind in WITH_SETTINGS if hasattr(settings, kind)):
        used = settings_of(kind, getattr(settings, kind)).model_fields
        needs += [
            (settings_of(kind, name).model_fields.keys() - used, False, f"--{kind} {name}") for name in COMPONENTS[kind]
        ]
    idle = {name: what for names, active, what in needs if not active for name in names}
    return {**idle, **make_grader(settings).idle_settings()} if isinstance(settings, TrainSettings) else idle


def changed_among(given: Collection[str], *settings: BaseModel) -> set[str]:
    """Returns those of the given settings that are not at their defaults."""
    return {
        name
        for one in settings
        for name, field in type(one).model_fields.items()
        if name in given and getattr(one, name) != field.get_default(call_default_factory=True)
    }


def refuse_idle(given: Collection[str], idle: Mapping[str, str]) -> None:
    if name := min(idle.keys() & set(given), default=None):
        raise UserError(f"--{name.replace('_', '-')} would have no effect, since it needs {idle[name]}; drop it.")
