"""Every setting, once. Each field is a recipe key and a flag; None means that abbel chooses and says what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from abbel_cli.core.components import COMPONENTS, Loss, load_component
from abbel_cli.core.messages import Message, with_fields
from abbel_cli.core.prompts import Prompts
from abbel_cli.core.records import Episode
from abbel_cli.core.schema import Settings, option
from abbel_cli.util.errors import UserError

EXECUTION = ("engine", "tensor_parallel", "compile", "speculate", "micro_batch_tokens", "wandb", "wandb_project")
CHECKPOINTING = (
    *("save_every", "keep_checkpoints", "keep_optimizer"),
    *("eval_every", "on_checkpoint", "on_checkpoint_timeout"),
)
"""These two hold the settings that change no result's distribution."""
PAPER_SETTINGS: dict[str, Any] = {"tasks_per_step": 16, "group_size": 2, "kl_coef": 0.01, "entropy_coef": 0.001}
"""Where the paper differs from our defaults. Its own environments keep these."""
TEMPLATE_DATE = date(2026, 1, 1)
THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The names by which chat templates know `--thinking`."""
_WORTH_COMPILING = 100_000
_MODE_ALIASES = {"belief": "abbel", "history": "full"}


def _choices(kind: str) -> str:
    return f"{', '.join(COMPONENTS[kind])}, or your own file.py:name"


@dataclass(frozen=True)
class CallLimits:
    """The most that an episode may make of each."""

    calls: int
    actions: int
    belief_retries: int


class PlaySettings(Settings):
    """How a model plays episodes, in training and in evaluation alike."""

    model: str | None = option(None, "A hub name or a folder; by default, one that fits the machine.", "Model")
    revision: str | None = option(None, "The hub revision of the model.", "Model")
    engine: Literal["auto", "vllm", "embedded"] = option(
        "auto", "What samples replies; auto is vLLM on a GPU.", "Model"
    )
    tensor_parallel: int | None = option(
        None, "GPUs that share one vLLM engine; by default the fewest that fit.", "Model", ge=1
    )
    precision: Literal["auto", "bf16", "fp32"] = option("auto", "Arithmetic; auto is bf16 where it is fast.", "Model")
    compile: bool | None = option(None, "Compile the model's layers; by default, for long jobs.", "Model")
    seed: int = option(0, "Decides the tasks and every sample.", "Model", ge=0)
    temperature: float = option(1.0, "Sampling temperature. Nothing else shapes the samples.", "Model", ge=0)
    template_date: date = option(TEMPLATE_DATE, "The date for chat templates that read the clock.", "Model")
    thinking: bool | None = option(None, "Switch thinking on or off in the chat template.", "Model")
    template_arguments: dict[str, Any] = option({}, "Further arguments of the chat template.", "Model")

    mode: str = option("abbel", f"What each call sees: {_choices('mode')}.", "Episodes")
    max_reply_tokens: int | None = option(512, "The longest reply.", "Episodes", ge=1)
    max_prompt_tokens: int | None = option(
        None, "The budget of a prompt; 2,048, or 16,384 with the whole history.", "Episodes", ge=1
    )
    tool_format: Literal["auto", "native", "tags"] = option(
        "auto", "How tools are called; auto is the model's own format, if it has one.", "Episodes"
    )
    call_limit: Literal["fair", "paper"] = option(
        "fair", "Two tries at each turn in every mode; or the paper's limit, which counts beliefs too.", "Episodes"
    )
    max_calls: int | None = option(None, "Limit an episode's calls of all kinds instead.", "Episodes", ge=1)
    max_observation_tokens: int | None = option(None, "Cut each observation to this length.", "Episodes", ge=1)
    on_slip: Literal["retry", "end"] = option(
        "retry", "Whether an unparsable reply costs a call or the episode.", "Episodes"
    )
    keep_reasoning: bool = option(True, "Keep earlier reasoning in modes that keep the history.", "Episodes")
    reasoning_budget: int | None = option(
        None, "Close a thought that is still open after this many tokens.", "Episodes", ge=1
    )
    belief_every: int = option(1, "Rewrite the belief after this many actions.", "Episodes", ge=1)
    belief_source: Literal["policy", "frozen", "history"] = option(
        "policy", "Who writes beliefs: the policy, a frozen model, or nobody.", "Episodes"
    )
    belief_model: str | None = option(None, "The frozen belief writer; by default the starting model.", "Episodes")
    max_belief_tokens: int | None = option(None, "Cut each belief to this length.", "Episodes", ge=1)
    prompts: Prompts = Prompts()

    wandb: bool = option(False, "Log to Weights & Biases.", "Logging")
    wandb_project: str = option("abbel", "The project to log to.", "Logging")

    @field_validator(*COMPONENTS, check_fields=False)
    @classmethod
    def _known_component(cls, name: str | None, info: ValidationInfo) -> str | None:
        if info.field_name == "grader" and name in (None, "none"):
            return None
        name = _MODE_ALIASES.get(str(name), name)
        if name not in COMPONENTS[str(info.field_name)] and ":" not in str(name):
            raise ValueError(f"use {_choices(str(info.field_name))}")
        return name

    @cached_property
    def memory(self) -> Any:
        """The mode's subclass of `Memory`."""
        if not hasattr(memory := load_component("mode", self.mode), "action_messages"):
            raise UserError(f"{self.mode} is not a memory mode; make it a subclass of abbel_cli.Memory.")
        return memory

    @property
    def mode_name(self) -> str:
        """What results call the mode. The user's own goes by its class, wherever its file lies."""
        return self.mode.rpartition(":")[2]

    @model_validator(mode="after")
    def _consistent_play(self) -> Self:
        self.memory.check(self)
        if self.belief_source == "frozen" and not self.writes_beliefs:
            raise ValueError(f"--mode {self.mode} makes no belief calls; drop --belief-source frozen")
        if self.belief_model and self.belief_source != "frozen":
            raise ValueError("--belief-model names the frozen belief writer; add --belief-source frozen")
        if self.reasoning_budget and self.max_reply_tokens and self.reasoning_budget + 8 > self.max_reply_tokens:
            raise ValueError("--reasoning-budget leaves no room for an answer; lower it, or raise --max-reply-tokens")
        return self

    def compiles_for(self, episodes: int) -> bool:
        """Returns whether to compile. That takes up to a minute, which a short job would not win back."""
        long = episodes * (self.max_reply_tokens or 0) >= _WORTH_COMPILING
        return long if self.compile is None else self.compile

    @cached_property
    def chat_template_kwargs(self) -> dict[str, Any]:
        switches = {} if self.thinking is None else dict.fromkeys(THINKING_SWITCHES, self.thinking)
        return {**switches, **self.template_arguments}

    def with_template_arguments(self, messages: list[Message]) -> list[Message]:
        return with_fields(messages, chat_template_kwargs=self.chat_template_kwargs)

    @property
    def writes_beliefs(self) -> bool:
        return self.memory.writes_beliefs and self.belief_source != "history"

    @property
    def prompt_limit(self) -> int:
        bounded = (self.memory.fits_budget or not self.memory.keeps_history) and self.belief_source != "history"
        return self.max_prompt_tokens or (2048 if bounded else 16384)

    @property
    def context(self) -> int:
        """The longest call."""
        return self.prompt_limit + (self.max_reply_tokens or 0)

    @property
    def is_served(self) -> bool:
        """Whether a server plays. Its prompts are held to `max_prompt_tokens` only if that is set."""
        return False

    def call_limits(self, max_turns: int, training: bool) -> CallLimits:
        """Returns an episode's limits. By default beliefs are counted apart, so that every mode has as many tries."""
        if self.max_calls or self.call_limit == "paper":
            calls = self.max_calls or max_turns * (2 if training or self.writes_beliefs else 1)
            return CallLimits(calls, calls, calls)
        actions, retries = 2 * max_turns, max_turns
        return CallLimits(actions + (actions + retries if self.writes_beliefs else 0), actions, retries)


class TrainSettings(PlaySettings):
    steps: int = option(140, "GRPO steps. Raise it to continue a finished run.", "Training", ge=0)
    tasks_per_step: int = option(8, "Tasks in a step.", "Training", ge=1)
    group_size: int = option(4, "Episodes of each task.", "Training")
    lr: float | None = option(
        None, "Learning rate; 1e-6, 1e-5 with LoRA, more for a small warm-started model.", "Training", ge=0
    )
    lora_rank: int | None = option(
        None, "0 trains all weights; by default 0 where that fits, else 32.", "Training", ge=0
    )
    kl_coef: float = option(0.0, "Weight of the KL to step 0; 0 skips the reference pass.", "Training", ge=0)
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.", "Training", ge=0)
    weight_decay: float = option(0.01, "AdamW's weight decay.", "Training", ge=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm.", "Training", gt=0)
    staleness: int = option(0, "Start episodes up to this many updates early; 0 is on-policy.", "Training", ge=0)
    speculate: bool = option(
        True, "Let vLLM on a GPU draft tokens, if a trial finds that exact and faster.", "Training"
    )
    micro_batch_tokens: int | None = option(
        None, "Tokens in one pass; by default sized from the memory.", "Training", ge=1
    )

    advantage: str = option("grpo", f"From a group's rewards to advantages: {_choices('advantage')}.", "Algorithm")
    loss: str = option("clipped", f"Each token's loss: {_choices('loss')}.", "Algorithm")
    loss_mean: Literal["tokens", "episodes", "constant"] = option(
        "tokens", "Average the loss over tokens, over episodes, or by a constant.", "Algorithm"
    )
    refill_ties: int = option(
        0, "Draw up to this many further rounds of tasks to replace groups that tie.", "Algorithm", ge=0
    )
    discount: float | None = option(
        None, "Give each call its own return, discounted by this for each turn.", "Algorithm", gt=0, le=1
    )
    updates_per_step: int = option(1, "Optimizer updates on each batch; from 2, the clip binds.", "Algorithm", ge=1)
    lr_schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the learning rate falls towards the last of --steps.", "Algorithm"
    )
    warmup_steps: int = option(0, "Steps over which the learning rate first rises.", "Algorithm", ge=0)
    lora_alpha: float | None = option(None, "LoRA's scale times its rank; by default the rank.", "Algorithm", gt=0)

    warm_start_steps: int | None = option(
        None, "Steps of imitating the teacher first; 0 with a GPU.", "Warm start", ge=0
    )
    warm_start_from: Path | None = option(
        None, "Imitate this folder's successful episodes, or this file of chat messages.", "Warm start"
    )
    warm_start_episodes: int = option(8, "Teacher episodes in each such step.", "Warm start", ge=1)
    warm_start_lr: float | None = option(
        None, "Its peak learning rate; by default set by the model's size.", "Warm start", gt=0
    )

    grader: str | None = option(None, f"Grades beliefs: {_choices('grader')}.", "Belief grading")
    grader_weight: float | None = option(
        None, "Scales the pairs' advantages; 16 for likelihood, 2 for domain, else 1.", "Belief grading", ge=0
    )
    pair_scaling: Literal["std", "none"] = option(
        "std", "Whether a pair's advantages are divided by their deviation.", "Belief grading"
    )
    grade_floor: float | None = option(None, "Clip grades from below.", "Belief grading")
    grade_ceiling: float | None = option(None, "Clip grades from above.", "Belief grading")
    grade_cutoff: float | None = option(
        None, "A grade under this drops the episode's later pairs; 1 for domain.", "Belief grading"
    )
    invalid_grade: float | None = option(
        None, "An unparsable belief's grade; by default 1 under its partner's.", "Belief grading"
    )
    belief_penalty: float = option(
        0.0, "Advantage lost per token of peak belief above the batch's mean.", "Belief grading", ge=0
    )

    save_every: int = option(20, "Steps between checkpoints. The last step is always saved.", "Checkpoints", ge=1)
    keep_checkpoints: int | None = option(
        None, "Keep only this many, besides step 0 and the best.", "Checkpoints", ge=1
    )
    keep_optimizer: Literal["latest", "all"] = option(
        "latest", "Which checkpoints keep their optimizer state.", "Checkpoints"
    )
    eval_every: int | None = option(
        None, "Steps between validations. Each is saved; the best is marked.", "Checkpoints", ge=1
    )
    eval_episodes: int = option(128, "Episodes in a validation.", "Checkpoints", ge=1)
    on_checkpoint: str | None = option(
        None, "A command to run on each; it may use {checkpoint} {model} {step} {run} {name}.", "Checkpoints"
    )
    on_checkpoint_timeout: float = option(3600, "Seconds that the command may take.", "Checkpoints", gt=0)

    @field_validator("group_size")
    @classmethod
    def _a_real_group(cls, size: int) -> int:
        if size < 2:
            raise ValueError("the episodes of a group are compared with each other, so use 2 or more")
        return size

    @field_validator("warm_start_from")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @model_validator(mode="after")
    def _consistent_training(self) -> Self:
        if self.temperature == 0:
            raise ValueError("training learns from differing samples, so --temperature must be above 0")
        if self.max_reply_tokens is None:
            raise ValueError("training needs a limit on replies; set --max-reply-tokens")
        if self.grader and not (self.writes_beliefs and self.belief_source == "policy"):
            raise ValueError("--grader needs beliefs that the policy writes in calls of their own; use --mode abbel")
        if self.grade_floor is not None and self.grade_ceiling is not None and self.grade_floor >= self.grade_ceiling:
            raise ValueError("--grade-floor must be under --grade-ceiling")
        return self

    @property
    def compiles(self) -> bool:
        return self.compiles_for(self.steps * self.tasks_per_step * self.group_size)

    @cached_property
    def grader_code(self) -> Any:
        """The grader's class or function, or None."""
        return self.grader and load_component("grader", self.grader)

    @cached_property
    def advantage_function(self) -> Callable[[list[Episode]], Sequence[float]]:
        return load_component("advantage", self.advantage)

    @cached_property
    def loss_function(self) -> Loss:
        return load_component("loss", self.loss)


class EvalSettings(PlaySettings):
    episodes: int = option(128, "Episodes for each model or checkpoint.", "Evaluation", ge=1)
    split: Literal["train", "validation", "test"] = option("test", "The tasks to play.", "Evaluation")
    concurrency: int = option(256, "Episodes in play at once.", "Evaluation", ge=1)
    base_url: str | None = option(None, "An OpenAI-compatible server that serves --model.", "Evaluation")
    max_cost: float | None = option(None, "Stop once the paid calls have cost this much.", "Evaluation", gt=0)
    prices: list[str] = option(
        [], "For servers that report no cost: MODEL=IN/OUT per million tokens, with commas between.", "Evaluation"
    )
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = option(
        None, "How hard a hosted model thinks; by default the server chooses.", "Evaluation"
    )
    request_timeout: float = option(
        900, "Seconds to wait for a server's reply before asking again.", "Evaluation", gt=0
    )
    api_key_env: str | None = option(None, "The environment variable that holds that server's key.", "Evaluation")

    @property
    def is_served(self) -> bool:
        return bool(self.base_url)

    @model_validator(mode="after")
    def _consistent_evaluation(self) -> Self:
        if self.base_url and not self.model:
            raise ValueError("--base-url needs the name that the server knows the model by; add --model")
        if self.base_url and self.reasoning_budget:
            raise ValueError("--reasoning-budget edits a reply's tokens, which a server does not allow; drop it")
        if self.max_reply_tokens is None and not self.base_url:
            raise ValueError("a local model needs a limit on replies; set --max-reply-tokens")
        return self
