"""`abbel env new`: an environment and a recipe to start from."""

import re
from pathlib import Path

from abbel_cli.util.errors import UserError

_HERE = Path(__file__).parent


def write_scaffold(place: Path) -> list[Path]:
    """Writes NAME.py and NAME.yaml, where `place` is FOLDER/NAME."""
    name = place.name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        raise UserError(f"An environment cannot be called {name!r}; use a letter, then letters, digits, _ and -.")
    files = [place.with_name(f"{name}{suffix}") for suffix in (".py", ".yaml")]
    if taken := next((file for file in files if file.exists()), None):
        raise UserError(f"{taken} already exists; choose another name, or remove it.")
    words = {"template": name, "Template": "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name))}
    place.parent.mkdir(parents=True, exist_ok=True)
    for file in files:
        template = (_HERE / f"template{file.suffix}").read_text(encoding="utf-8")
        file.write_text(re.sub("[Tt]emplate", lambda word: words[word[0]], template), encoding="utf-8")
    return files
