"""Training steps over planned calls, through the engine and learner that `abbel train` uses."""

from collections.abc import AsyncIterator, Sequence

from abbel_cli.agent.batch import gather
from abbel_cli.agent.records import Tokens
from abbel_cli.bench.workload import PlannedCall, PlannedEpisode
from abbel_cli.engines.sampler import Request, Sampler
from abbel_cli.training.learner import Update
from abbel_cli.training.packing import Row
from abbel_cli.training.rollouts import Ahead
from abbel_cli.training.stack import Stack
from abbel_cli.training.stopwatch import Stopwatch


async def replay_call(sampler: Sampler, call: PlannedCall, seed: int, adapter: str | None) -> Tokens:
    """Real sampling; with no stop token, the reply has exactly the planned length."""
    reply = await sampler.complete(Request(call.prompt, call.reply_tokens, seed, adapter=adapter))
    return Tokens(call.prompt, reply.ids, reply.logprobs)


async def replay_episodes(stack: Stack, work: Sequence[PlannedEpisode]) -> list[Row]:
    async def play(seed: int, episode: PlannedEpisode) -> list[Row]:
        return [
            Row(await replay_call(stack.sampler, call, seed, stack.adapter), episode.advantage)
            for call in episode.calls
        ]

    return [row for rows in await gather(play(*numbered) for numbered in enumerate(work)) for row in rows]


async def replay_steps(
    stack: Stack, works: Sequence[Sequence[PlannedEpisode]], staleness: int = 0
) -> AsyncIterator[tuple[dict[str, float], Update]]:
    ahead = Ahead(lambda step: replay_episodes(stack, works[step]), staleness, len(works) - 1)
    for step in range(len(works)):
        watch = Stopwatch(stack.learner.policy.machine)
        with watch.timing("rollout"):
            rows = await ahead.take(step)
        with watch.timing("update"):
            stack.step(update := stack.backward(rows))
        with watch.timing("sync"):
            stack.sync()
        yield watch.result(), update
