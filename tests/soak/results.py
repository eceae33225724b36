"""What a command left in its folder, in a form that two runs of it must agree on."""

import hashlib
import json

from safetensors.torch import load_file


def _lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def _content(file):
    if file.name == "metrics.jsonl":
        return [{name: value for name, value in line.items() if not name.endswith("_s")} for line in _lines(file)]
    if file.name == "run.json":
        return {**json.loads(file.read_bytes()), "id": None}
    if file.name == "episodes.jsonl":  # An evaluation stores them as they end.
        return sorted(_lines(file), key=lambda episode: (episode["step"], episode["index"]))
    if file.suffix == ".safetensors":
        return {name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for name, tensor in load_file(file).items()}
    if file.name == "adapter_config.json":  # peft writes a set in any order.
        config = json.loads(file.read_bytes())
        return {**config, "target_modules": sorted(config["target_modules"])}
    return hashlib.sha256(file.read_bytes()).hexdigest()


def contents(folder):
    """Every file, hidden ones too: a draft that is never cleared away is a leak."""
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and file.name != ".lock")
    links = {link.name: link.readlink() for link in folder.iterdir() if link.is_symlink()}
    return {str(file.relative_to(folder)): _content(file) for file in files} | links
