"""Methods that use each kind of concurrency, and a mixing policy that depends on the parents it sees."""

import asyncio
import os

import anyio

from tts_async import Method


def alternate_by_parents(draw):
    return [[1, 1], [0, 1], [1, 0]][len(draw.parents)]


async def draft_and_revise(turn, style=""):
    draft = await turn.ask("answer")
    return await turn.after(draft).ask("critique", answer=style)


def aggregate(turn, replies):
    return turn.ask("aggregate", candidates=" ".join(map(str, replies)))


class Branching(Method):
    sizes = {"states": 2, "population": 2}  # noqa: RUF012


class Gather(Branching):
    async def advance(self, turn, previous):
        return await aggregate(turn, await asyncio.gather(*(draft_and_revise(turn) for _ in range(4))))


class TaskGroups(Branching):
    async def advance(self, turn, previous):
        replies = {}

        async def run_branch(index):
            replies[index] = await draft_and_revise(turn)

        async with asyncio.TaskGroup() as outer, anyio.create_task_group() as inner:
            for index in range(2):
                outer.create_task(run_branch(index))
                inner.start_soon(run_branch, index + 2)
        return await aggregate(turn, [replies[index] for index in range(4)])


class Background(Branching):
    """The main task calls while its branches, which await parents, are still running."""

    async def advance(self, turn, previous):
        async def run_branch(slot):
            await turn.ask("answer")
            return await turn.ask("critique", answer=await previous[slot])

        task, gathered = asyncio.create_task(run_branch(0)), asyncio.gather(run_branch(1))
        replies = [await turn.ask("answer") for _ in range(3)]
        replies += [await task, await turn.ask("answer"), *await gathered]
        return await aggregate(turn, replies)


class Nested(Branching):
    async def advance(self, turn, previous):
        async def run_two_rounds():
            await asyncio.gather(draft_and_revise(turn), draft_and_revise(turn))
            return (await asyncio.gather(draft_and_revise(turn)))[0]

        return await aggregate(turn, await asyncio.gather(run_two_rounds(), run_two_rounds()))


class AsCompleted(Branching):
    async def advance(self, turn, previous):
        branches = [draft_and_revise(turn, style) for style in ("terse", "formal", "casual", "strict")]
        return await aggregate(turn, sorted([str(await reply) for reply in asyncio.as_completed(branches)]))


class SettingsAndSamples(Branching):
    async def advance(self, turn, previous):
        async def run_branch(temperature):
            await turn.ask("answer")
            (number,) = turn.sample(1000, 1)
            await turn.using(temperature=temperature).ask("answer")
            return await turn.ask("critique", answer=number)

        return await aggregate(turn, await asyncio.gather(*map(run_branch, (0.6, 0.7, 0.8))))


class JoinedParents(Branching):
    async def advance(self, turn, previous):
        async def run_branch(slot):
            await turn.ask("answer")
            return await turn.ask("critique", answer=await previous[slot])

        return await aggregate(turn, await asyncio.gather(run_branch(0), run_branch(1)))


def create_nonce():
    return os.urandom(8).hex()


class Steps(Branching):
    async def advance(self, turn, previous):
        async def run_branch():
            draft = await turn.ask("answer")
            return await turn.after(draft).ask("critique", answer=await turn.once(create_nonce))

        return await aggregate(turn, await asyncio.gather(*(run_branch() for _ in range(3))))


class WorkerPool(Branching):
    """Arrival order decides which branch takes which item."""

    async def advance(self, turn, previous):
        items, replies = list(range(6)), {}

        async def run_worker():
            while items:
                item = items.pop()
                nonce = await turn.once(lambda item: create_nonce(), item)
                replies[item] = await turn.ask("critique", answer=nonce)

        await asyncio.gather(run_worker(), run_worker())
        return await aggregate(turn, [replies[item] for item in range(6)])


class SampledPrompts(Branching):
    """Each branch draws its sample before any reply arrives."""

    async def advance(self, turn, previous):
        async def run_branch():
            return await turn.ask("critique", answer=turn.sample(1000, 1))

        return await aggregate(turn, await asyncio.gather(*(run_branch() for _ in range(3))))


class DelayedStep(Branching):
    """On a resume, the first branch claims the stored step of the second, which is still asleep."""

    async def advance(self, turn, previous):
        async def run_branch(index):
            await asyncio.sleep(0.3 * index)
            if index == 0:
                await turn.ask("critique", answer="first branch")
            return await turn.once(create_nonce)

        return await aggregate(turn, await asyncio.gather(*map(run_branch, range(2)), return_exceptions=True))
