"""A memory mode: `abbel train demo --mode first_and_latest.py:FirstAndLatest --latest 1 --grader none`."""

from pydantic import Field

from abbel_cli import Exchange, Memory, Message, Reply


class FirstAndLatest(Memory):
    """Shows the first exchange and the latest few, and writes no belief."""

    class Settings(Memory.Settings):
        latest: int = Field(2, ge=1, description="Exchanges to keep besides the first.")

    def record(self, reply: Reply | None, exchange: Exchange) -> None:
        self.recent.append(exchange)
        del self.recent[1 : -self.settings.latest]

    def action_messages(self, hint: str) -> list[Message]:
        template = "{task}\n\n{recent}\n\n{hint}\n\n{action_format}"
        return self.conversation(template, recent=self.exchanges(), hint=hint)
