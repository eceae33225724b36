"""What to time."""

from typing import Literal, Self

from pydantic import model_validator

from abbel_cli.core.schema import Settings, option


class BenchSettings(Settings):
    model: str | None = option(None, "A hub name or a folder; by default, one that fits the machine.", "Model")
    shape: Literal["qwen2.5-1.5b", "qwen2.5-7b"] | None = option(
        None, "Random weights in this shape, with no download.", "Model"
    )
    engine: Literal["auto", "vllm", "embedded"] = option("auto", "What samples replies.", "Model")
    precision: Literal["auto", "bf16", "fp32"] = option("auto", "Arithmetic.", "Model")
    compile: bool = option(True, "Compile the model's layers, as a long run does.", "Model")
    lora_rank: int | None = option(None, "0 trains all weights; by default 0 where that fits, else 32.", "Model", ge=0)
    steps: int = option(1, "Steps to average, after a small one that is not timed.", "Work", ge=1)
    episodes: int | None = option(None, "Episodes in a step; 32 on a GPU, else 16.", "Work", ge=1)
    max_attempts: int | None = option(None, "Turns in the longest episode; 12 on a GPU, else 3.", "Work", ge=1)
    staleness: int = option(0, "Start episodes up to this many steps early.", "Work", ge=0)
    seed: int = option(0, "Decides the call lengths.", "Work", ge=0)

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.model and self.shape:
            raise ValueError("--model and --shape both say what to time; drop one")
        return self
