"""What indexes, the server and its client have in common: records, protocols, limits and settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self

import psutil
from pydantic import AfterValidator, model_validator

from abbel_cli.core.schema import Settings, option
from abbel_cli.util.urls import is_loopback

CORPUS_FILE = "corpus.jsonl"
"""The name of a prepared folder's passages."""
Passage = dict[str, str]
"""`id`, and `contents`: a quoted title, a newline and the text."""


@dataclass(frozen=True, slots=True)
class Hit:
    passage: Passage
    score: float

    @property
    def title(self) -> str:
        """The first line with its quotes, unless it is the only one."""
        first, more, _ = self.passage["contents"].strip().partition("\n")
        return first.strip() if more else '""'

    @property
    def text(self) -> str:
        return self.passage["contents"].strip().split("\n", 1)[-1]


class Index(Protocol):
    method: str
    size: int

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        """Returns, for each query, at most `topk` different passages, best first."""


class Retriever(Protocol):
    async def search(
        self, queries: Sequence[str], topk: int, on_retry: Callable[[], None] | None = None
    ) -> list[list[Hit]]:
        """Raises ServiceError once a server has stayed down through its retries."""


def contents(title: str, text: str) -> str:
    return f'"{" ".join(title.split())}"\n{text.strip()}'


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 0.1):,.1f} MB"


def memory_note(needed: int) -> str:
    available = psutil.virtual_memory().available
    return f"The index needs {in_units(needed)} of memory; {in_units(available)} is available."


PORT = 8013
DEFAULT_ENCODER = "intfloat/e5-base-v2"
MAX_BODY_BYTES = 4 * 2**20
MAX_QUERIES = 4096
MAX_TOPK = 100
MAX_HITS = 50_000
"""Queries times `topk`, in one request."""
MAX_QUERY_CHARACTERS = 2000
"""The rest of a query is ignored, as the encoder ignores all but its first tokens."""

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


def _model_name(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


class IndexSettings(Settings):
    corpus: AbsolutePath | None = option(None, "The passages: a JSONL file, or a prepared folder.", "Index")
    index: AbsolutePath | None = option(
        None, "A folder to build in or reuse, a FAISS file or a Lucene folder; by default, in the cache.", "Index"
    )
    method: Literal["bm25", "dense"] | None = option(None, "By default that of --index, or bm25.", "Index")
    encoder: Annotated[str, AfterValidator(_model_name)] | None = option(
        None, f"The e5 model for dense search; by default that of --index, or {DEFAULT_ENCODER}.", "Index"
    )
    compression: Literal["flat", "sq8", "pq"] | None = option(
        None, "Dense vectors kept whole (the default), or 4 or 32 times smaller.", "Index"
    )
    nprobe: int = option(64, "Clusters that a compressed index searches.", "Index", ge=1)

    @model_validator(mode="after")
    def _consistent_index(self) -> Self:
        if self.method == "bm25" and (self.encoder or self.compression):
            raise ValueError("--encoder and --compression are for dense search; drop them, or use --method dense")
        return self


class ServerSettings(IndexSettings):
    host: str = option("127.0.0.1", "The address to listen on.", "Server", min_length=1)
    port: int = option(PORT, "The port to listen on.", "Server", ge=1, le=65535)
    topk: int = option(3, "Passages for each query, unless a request says.", "Server", ge=1, le=MAX_TOPK)
    key_env: str | None = option(None, "The environment variable with a token that clients must send.", "Server")
    trusted_network: bool = option(False, "Serve other machines without a token.", "Server")

    @model_validator(mode="after")
    def _not_open_to_all(self) -> Self:
        if not (is_loopback(self.host) or self.key_env or self.trusted_network):
            raise ValueError(
                f"other machines can reach {self.host}; require a token with --key-env NAME, or pass --trusted-network"
            )
        return self

    @property
    def url(self) -> str:
        """Where this machine finds the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
