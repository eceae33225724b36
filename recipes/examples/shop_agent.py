"""An agent of the `openai-agents` package, trained unchanged."""

from agents import Agent, AgentsException, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI
from shop import query, questions, states

from abbel_cli import AgentEnvironment, Split, Task


async def ask(question: str, base_url: str) -> str:
    """The agent, which knows nothing of abbel."""
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        model = OpenAIChatCompletionsModel("shop", client)
        agent = Agent("Clerk", instructions="Look it up, then answer.", tools=[function_tool(query)], model=model)
        result = await Runner.run(agent, question, run_config=RunConfig(tracing_disabled=True))
    return result.final_output


class ShopAgent(AgentEnvironment):
    def tasks(self, split: Split) -> list[Task]:
        return questions(split)

    async def run(self, task: Task, base_url: str) -> float:
        try:
            return states(await ask(task["question"], base_url), task["answer"])
        except AgentsException:  # The model's mistake, such as a call of a tool that does not exist.
            return 0
