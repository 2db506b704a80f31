import asyncio
from functools import partial

from oneletter.concurrency import all_of


async def test_results_keep_their_order_and_only_so_many_run_at_once():
    running, most = set(), []

    async def work(number):
        running.add(number)
        most.append(len(running))
        for _ in range(number % 4 + 1):
            await asyncio.sleep(0)
        running.remove(number)
        return number

    assert await all_of([partial(work, number) for number in range(20)], 3) == list(range(20))
    assert max(most) == 3
