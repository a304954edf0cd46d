"""How many workers one request may take down."""

from array import array
from unittest.mock import Mock

import pytest

from router.dispatch.flight import MOST_ATTEMPTS, Flight
from router.messages import Sampling
from router.request import Caller, Generation, Request


@pytest.mark.parametrize(("resumable_tokens", "attempts", "resumes"), [(0, 3, 0), (1000, MOST_ATTEMPTS, 9)])
async def test_only_tokens_that_are_kept_clear_a_request_of_suspicion(resumable_tokens, attempts, resumes):
    body = Generation(array("I", [1]), Sampling(max_tokens=500), False, resumable_tokens)
    flight = Flight(Mock(workers=range(8)), Request(body, Caller()), Mock())
    while flight.ended_s is None:
        flight.lease(Mock())
        body.made.extend([7] * 5)
        flight.output(None, 5)
        flight.lost("it crashed")
    assert "may be the cause" in flight.error.message
    assert (len(flight.workers), flight.resumes) == (attempts, resumes)
