"""Finding a model's files, in a folder or on the hub. Only safetensors are read, and no model's code is run."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.hashing import weights_hash
from abbel_cli.util.process import undo_after_call

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_NOT_ARCHITECTURE = ("_name_or_path", "dtype", "transformers_version", "use_cache")


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    revision: str | None = None
    """The hub's commit; None for a local folder."""
    random_weights: bool = False

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelSource":
        """Locates a model without fetching its weights, so that a mistake is named before a long download."""
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            undo_after_call(transformers.logging.enable_progress_bar)
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(str(folder.resolve()), folder.resolve())
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise UserError(f"There is no model folder {name}; check the path, or use a hub name.")
        with disable_progress_bars():
            folder = _download(name, revision, _SMALL_FILES)
        return cls(name, folder, folder.name)

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists()

    @cached_property
    def config(self) -> PreTrainedConfig:
        if self.is_adapter:
            raise UserError(f"{self.name} is a LoRA adapter; merge it with `abbel export` and use the result.")
        if not (self.folder / "config.json").exists():
            raise UserError(f"{self.name} has no config.json; name a model or one checkpoint's folder.")
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"transformers cannot read {self.name} ({first_line(error)}); use another model.") from None
        if kernel := next(_hub_kernels(config), None):
            raise UserError(f"{self.name} names the code {kernel} on the hub; remove that from its config.json.")
        if getattr(config, "quantization_config", None):
            raise UserError(f"{self.name} is quantised, and abbel computes in bf16 or fp32; use its original weights.")
        return config

    @property
    def architecture(self) -> dict[str, Any]:
        """The config, less whatever may differ between models that differ in their weights alone."""
        return {name: value for name, value in self.config.to_dict().items() if name not in _NOT_ARCHITECTURE}

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**20

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files, fetched if need be, and checked to be whole."""
        if self.revision:
            self._fetched  # noqa: B018
        index = self.folder / "model.safetensors.index.json"
        names = ["adapter_model.safetensors" if self.is_adapter else "model.safetensors"]
        if index.exists() and not (self.folder / names[0]).exists():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not (self.folder / names[0]).exists() and not index.exists() and (self.revision or self._is_pickled):
            raise UserError(
                f"{self.name} has no safetensors, and abbel reads no pickled weights, since those can run code; "
                "load it in transformers and call `save_pretrained`."
            )
        for name in names:
            try:
                with safe_open(self.folder / name, "pt"):
                    pass
            except (OSError, SafetensorError):
                raise UserError(f"{self.folder / name} is missing or half-written; fetch or save it again.") from None
        return [self.folder / name for name in names]

    @property
    def _is_pickled(self) -> bool:
        return any(self.folder.glob("*model*.bin")) or any(self.folder.glob("*.pth"))

    @cached_property
    def _fetched(self) -> Path:
        return _download(self.name, self.revision, ["model*.safetensors", "adapter_model.safetensors"])

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for file in self.weight_files():
            with safe_open(file, "pt") as opened:
                yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118

    def fingerprint(self) -> str:
        """Returns the hub's commit, or a hash of a local model's weights."""
        return self.revision or weights_hash(self.weight_files())

    def load(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """Loads the model in evaluation mode, where it stays: dropout would make one batch score two ways."""
        if self.random_weights:
            with torch.random.fork_rng(devices=[]), device:
                torch.manual_seed(0)
                return model_class(self.config).from_config(deepcopy(self.config), dtype=dtype).eval()
        self.weight_files()
        model, report = model_class(self.config).from_pretrained(
            self.folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise UserError(
                f"{self.name} has no weights for {min(report['missing_keys'])}; use a whole language model."
            )
        return model.eval()

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model's modules, with weights that have a shape and no memory."""
        try:
            with torch.device("meta"):
                return model_class(self.config).from_config(deepcopy(self.config))
        except ValueError:
            raise UserError(f"{self.name} is not a causal language model; use a chat model.") from None

    @cached_property
    def parameters(self) -> int:
        return self.skeleton.num_parameters()


def model_class(config: PreTrainedConfig) -> Any:
    """Returns the auto class to load with. Some text models come only inside a vision wrapper."""
    is_wrapped = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is not config
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def _hub_kernels(value: Any, is_implementation: bool = False) -> Iterator[str]:
    """Yields the kernels that a config names, which transformers would fetch and run without `trust_remote_code`."""
    if isinstance(value, PreTrainedConfig | dict):
        for name, inner in (value if isinstance(value, dict) else vars(value)).items():
            yield from _hub_kernels(inner, is_implementation or "_implementation" in str(name))
    elif is_implementation and "/" in str(value):
        yield str(value)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except GatedRepoError:
        raise UserError(f"The model {name} is gated; accept its terms on the hub, then run `hf auth login`.") from None
    except LocalEntryNotFoundError:
        raise UserError(
            f"The model {name} is no folder, and the hub did not supply it; check the name and the network."
        ) from None
    except (OSError, HFValidationError):
        raise UserError(f"The model {name} is no folder, and was not found on the hub; check the name.") from None
