"""The pinned RAM in which a GPU asks the host's worker for a layer's experts, and gets a reply.

It is a row of int64. A fence would cost several trips over a busy link, so every word of a message
carries a tag, by which its reader knows that it has arrived. Requests are numbered from 1.

    | COMPUTED | the reply | the request |

`COMPUTED` is the last request whose share the CPU has multiplied. A word of a request has 32 bits
of data under the low 32 bits of its number:

    | layer, rows, routers | for each row and router, the experts | the rows, if the CPU may help |

A word of a reply has `DATA_BITS` of data under the tag `number % TAGS + 1`, or under `CLOSED`. The
reply says what to wait for, what to copy from RAM, and where the chosen experts then are:

    | AWAITED | MOVES_NOW | MOVES_AHEAD | moves: source, target, bytes | a slot for each choice |

`AWAITED` is the request's number if the CPU has a share, and else 0. An expert of that share has
the slot 0. The moves ahead follow those for now, and bring the next layer's likely experts.

A prompt has no mailbox. For each layer the worker writes *orders*: a reply without tags, which ends
with a slot for each expert, and then with each expert's first row in the CPU's share, or -1.
Its first word is `CLAIMED`, which starts at 0 and counts the blocks of the moves ahead.
"""

from noria.base.units import round_up

COMPUTED, REPLY = 0, 16
ROWS_BIT, ROUTERS_BIT = 16, 24
DATA_BITS, TAGS, CLOSED = 48, 0x7FFE, 0x7FFF
AWAITED, MOVES_NOW, MOVES_AHEAD, MOVES = range(4)
CLAIMED = AWAITED
MOVE_WORDS = 3
_LINE_WORDS = 16


def header(layer: int, rows: int, routers: int) -> int:
    """The data of a request's first word."""
    return layer | rows << ROWS_BIT | routers << ROUTERS_BIT


def slots_start(distinct: int) -> int:
    """Where a reply lists the slots, for rows that choose at most `distinct` experts."""
    return MOVES + 2 * MOVE_WORDS * distinct


def reply_words(experts: int, pairs: int) -> int:
    """The room for any reply, with a slot for each of so many pairs, or for each expert."""
    return round_up(slots_start(experts) + max(experts, pairs), _LINE_WORDS)


def order_words(experts: int) -> int:
    """The size of a layer's orders in a prompt."""
    return round_up(slots_start(experts) + 2 * experts, _LINE_WORDS)


def request_words(rows: int, used: int, width: int) -> int:
    """The room for any request."""
    return 1 + rows * (2 * used + width)
