from abbel_cli.commands.display import console, facts_table, print_json
from abbel_cli.commands.options import Json


def doctor(json: Json = False) -> None:
    """Show what is installed, what fits in memory, and what to do next."""
    from abbel_cli.checks.doctor import examine

    findings = examine()
    if json:
        return print_json(findings)
    for heading, facts in findings.items():
        console().print(f"\n{heading.capitalize()}", style="underline")
        console().print(facts_table({str(name): value for name, value in facts.items()}))
