"""The replaceable parts of the algorithm. A setting names a built-in one, or the user's as `file.py:name`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import create_model

from abbel_cli.core.schema import Model, Settings, validate
from abbel_cli.util.errors import UserError
from abbel_cli.util.plugins import load_object

if TYPE_CHECKING:
    from torch import Tensor

COMPONENTS = {
    "mode": {
        "abbel": "abbel_cli.agent.modes:BeliefOnly",
        "full": "abbel_cli.agent.modes:FullHistory",
        "full-beliefs": "abbel_cli.agent.modes:HistoryWithBeliefs",
        "mem1": "abbel_cli.agent.modes:Mem1",
        "both": "abbel_cli.agent.modes:HistoryBesideBeliefs",
        "window": "abbel_cli.agent.budgeted:Window",
        "mask": "abbel_cli.agent.budgeted:Mask",
        "summary": "abbel_cli.agent.budgeted:Summary",
    },
    "grader": {
        "likelihood": "abbel_cli.grading.likelihood:Likelihood",
        "reconstruction": "abbel_cli.grading.reconstruction:Reconstruction",
        "domain": "abbel_cli.grading.domain:Domain",
        "outcome": "abbel_cli.grading.base:OutcomeGrader",
    },
    "advantage": {"grpo": "abbel_cli.training.advantages:grpo", "mean": "abbel_cli.training.advantages:mean_baseline"},
    "loss": {"clipped": "abbel_cli.training.losses:clipped"},
}
WITH_SETTINGS = ("mode", "grader")


@dataclass(frozen=True)
class TokenBatch:
    """What a loss is given. Each tensor has one entry for each sampled token, and holds whole sequences."""

    logprob: "Tensor"
    old_logprob: "Tensor"
    """Under the policy before this step's update. It has no gradient."""
    advantage: "Tensor"
    sequence: "Tensor"
    """The number of the call that the token belongs to, from 0."""

    def sequence_mean(self, values: "Tensor") -> "Tensor":
        """Returns, for each token, the mean of the values over its sequence."""
        sizes = self.sequence.bincount()
        return (values.new_zeros(len(sizes)).index_add(0, self.sequence, values) / sizes)[self.sequence]


Loss = Callable[[TokenBatch], "Tensor"]
AnyLoss = TypeVar("AnyLoss", bound=Loss)


def tokenwise(loss: AnyLoss) -> AnyLoss:
    """Marks a loss that treats each token alone, and is 0 without an advantage. It then needs one pass less."""
    vars(loss)["is_tokenwise"] = True
    return loss


def load_component(kind: str, name: str) -> Any:
    if not callable(component := load_object(COMPONENTS[kind].get(name, name))):
        raise UserError(f"{name} is not a function or a class, so it cannot be the --{kind}; name one that is.")
    return component


def settings_of(kind: str, name: str | None) -> type[Settings]:
    return getattr(load_component(kind, name), "Settings", Settings) if name else Settings


def user_settings(values: Mapping[str, Any]) -> list[type[Settings]]:
    """Returns the settings classes of the mode and the grader, where the values name them as code."""
    return [settings_of(kind, values[kind]) for kind in WITH_SETTINGS if ":" in str(values.get(kind))]


def with_components(schema: type[Model], values: Mapping[str, Any] = {}) -> type[Model]:
    """Returns the schema with the settings of the built-in modes and graders, and of those that the values name."""
    kinds = [kind for kind in WITH_SETTINGS if kind in schema.model_fields]
    own = user_settings({kind: values.get(kind) for kind in kinds})
    return _composed(schema, *own, *(settings_of(kind, name) for kind in kinds for name in COMPONENTS[kind]))


def build_settings(schema: type[Model], **values: Any) -> Model:
    return validate(with_components(schema, values), values)


@cache
def _composed(schema: type[Model], *parts: type[Settings]) -> type[Model]:
    if clash := {name for part in parts for name in part.model_fields} & schema.model_fields.keys():
        raise UserError(f"The setting {min(clash)!r} of your mode or grader is also one of abbel's; rename it.")
    bases = [part for part in dict.fromkeys(parts) if part.model_fields]
    bases = [part for part in bases if not any(part in other.__mro__[1:] for other in bases)]
    return create_model(schema.__name__, __base__=(*bases, schema))  # type: ignore[arg-type]
