"""Which requests hold the cache, and how many rows each gets in a pass. No tensor is involved."""

import itertools
from collections.abc import Sequence


def admitted(page_needs: Sequence[int], pages: int) -> int:
    """How many requests, oldest first, can run together.

    A request that has grown may so push out the youngest, which later reads its tokens again.
    """
    totals = itertools.accumulate(page_needs)
    return sum(total <= pages for total in totals)


def share_rows(unread: Sequence[int], alone: int, beside_answers: int) -> list[int]:
    """Each request's rows, before any tree. `unread` is 1 for a request that is answering.

    Prompts share their rows evenly, so that a short one does not wait for a long one. They get
    fewer beside answers, whose next tokens wait for the whole pass.
    """
    if max(unread) == 1:
        return list(unread)
    rows = [min(count, 1) for count in unread]
    spare = max((beside_answers if 1 in unread else alone) - sum(rows), 0)
    prompts = sorted((i for i, count in enumerate(unread) if count > 1), key=unread.__getitem__)
    for done, index in enumerate(prompts):
        extra = min(unread[index] - 1, spare // (len(prompts) - done))
        rows[index] += extra
        spare -= extra
    return rows
