from typing import Annotated

import typer

from abbel_cli.commands.display import console, facts_table, print_json, run_live
from abbel_cli.commands.options import Json

Check = Annotated[
    bool, typer.Option("--check", help="Also train a few steps on random weights, and say what held. Takes minutes.")
]


def doctor(check: Check = False, json: Json = False) -> None:
    """Show what is installed, what fits in memory, and what to do next."""
    from abbel_cli.bench.trial import FAILED, try_training
    from abbel_cli.checks.doctor import examine

    findings = examine()
    if check:
        findings["check"] = run_live(try_training)
    if json:
        print_json(findings)
    for heading, facts in () if json else findings.items():
        console().print(f"\n{heading.capitalize()}", style="underline")
        console().print(facts_table({str(name): value for name, value in facts.items()}))
    if any(line.startswith(FAILED) for line in findings.get("check", {}).values()):
        raise typer.Exit(1)
