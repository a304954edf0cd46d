"""Agents that replay recorded sessions, one turn after another."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from router.core.errors import SetupError
from router.scheduling.prefixes import BLOCK_TOKENS
from router.simulation.traffic import Arrival, extended, fresh_blocks


class Turn(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int  # how many of its first tokens the turn before had too
    gap_s: float  # since the last answer


@dataclass(frozen=True)
class Session:
    system_tokens: int  # sessions whose system prompts are equally long are taken to have the same one
    turns: Sequence[Turn]


class Agents:
    def __init__(
        self, sessions: Sequence[Session], context_tokens: int, max_gap_s: float = math.inf, seed: int = 1
    ) -> None:
        """A session ends before its first turn that is longer than `context_tokens`."""

        def fits(turn: Turn) -> bool:
            return turn.prompt_tokens + turn.output_tokens <= context_tokens

        cut = (Session(one.system_tokens, list(takewhile(fits, one.turns))) for one in sessions)
        self._sessions = [one for one in cut if one.turns]
        self._max_gap_s, self._seed = max_gap_s, seed
        if not self._sessions:
            raise SetupError(f"no session begins with a turn that fits {context_tokens} tokens; raise --context-tokens")

    def client(self, number: int) -> Iterator[Arrival]:
        """Without end. It begins at any turn, since a host that has run for a while has sessions of every age."""
        rng, fresh = random.Random(f"{self._seed} {number}"), fresh_blocks(number)
        [session] = rng.choices(self._sessions, [len(one.turns) for one in self._sessions])
        turns = session.turns[rng.randrange(len(session.turns)) :]
        while True:
            name, system = next(fresh), session.system_tokens
            blocks: Sequence[int] = range(system << 32, (system << 32) + system // BLOCK_TOKENS)
            for at, turn in enumerate(turns):
                kept = blocks[: turn.shared_tokens // BLOCK_TOKENS] if at else blocks
                blocks = extended(kept, turn.prompt_tokens, fresh)
                gap_s = min(turn.gap_s, self._max_gap_s)
                yield Arrival(gap_s, turn.prompt_tokens, turn.output_tokens, blocks=blocks, session=name)
            session = rng.choice(self._sessions)
            turns = session.turns
