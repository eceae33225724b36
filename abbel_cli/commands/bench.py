from collections.abc import Mapping
from typing import Any

import typer

from abbel_cli.bench.settings import BenchSettings
from abbel_cli.commands.display import console, facts_table, print_json, run_live
from abbel_cli.commands.options import Json, app_for
from abbel_cli.core.schema import validate


def build(args: list[str]) -> typer.Typer:
    return app_for(bench, BenchSettings)


def bench(json: Json = False, *, flags: Mapping[str, Any]) -> None:
    """Time training steps by phase, replaying the seeded call lengths of a lock step."""
    options = validate(BenchSettings, flags)

    from abbel_cli.bench import job

    result = run_live(lambda progress: job.bench(options, progress))
    if json:
        print_json(result)
    else:
        console().print(facts_table(result))
