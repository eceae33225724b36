"""Reading and writing recipe files."""

from pathlib import Path
from typing import Any

import yaml

from abbel_cli.util.errors import UserError

MAX_BYTES = 2**20
MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
    """Leaves every value but null as text, for the schema to type: YAML would read 01234567 as an octal number."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the 1 MiB limit for recipes; is it the right file?")
    try:
        _check_shape(content := path.read_bytes())
        values = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}; correct the YAML there.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings; write one `name: value` on each line.")
    return values


def _check_shape(content: bytes) -> None:
    depth = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it nests over {MAX_DEPTH} deep", problem_mark=event.start_mark)  # type: ignore[arg-type]
        if isinstance(event, yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="recipes take `extends`, not *aliases", problem_mark=event.start_mark)  # type: ignore[arg-type]


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
