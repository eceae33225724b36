from typing import Self

from pydantic import model_validator

from abbel_cli.core.schema import option
from abbel_cli.core.settings import EvalSettings
from abbel_cli.util.urls import is_loopback

NOT_FOR_SERVING = (
    *("episodes", "split", "concurrency", "max_cost", "prices", "wandb", "wandb_project", "tensor_parallel"),
    *("call_limit", "max_calls", "on_slip", "tool_format"),
)


class ServeSettings(EvalSettings):
    host: str = option("127.0.0.1", "The address to listen on. Any but loopback needs --key-env.", "Server")
    port: int = option(8100, "The port to listen on; 0 takes a free one.", "Server", ge=0, le=65535)
    key_env: str | None = option(None, "The environment variable that holds the key which clients send.", "Server")
    cache_mb: float = option(256, "Megabytes for the memories of recent histories.", "Server", gt=0)

    @model_validator(mode="after")
    def _not_open_to_all(self) -> Self:
        if not (self.key_env or is_loopback(self.host)):
            raise ValueError(f"other machines can reach {self.host}; name a variable with a key in --key-env")
        return self
