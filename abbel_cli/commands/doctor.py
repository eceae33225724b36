import typer

from abbel_cli.commands.options import Json, app_for


def build(args: list[str]) -> typer.Typer:
    return app_for(doctor)


def doctor(json: Json = False) -> None:
    """Show what is installed, what fits in memory, and what to do next."""
    from abbel_cli.commands.display import console, print_json
    from abbel_cli.commands.tables import facts_table
    from abbel_cli.doctor import examine

    findings = examine()
    if json:
        return print_json(findings)
    for heading, facts in findings.items():
        console().print(f"\n{heading.capitalize()}", style="underline")
        console().print(facts_table({str(name): value for name, value in facts.items()}))
