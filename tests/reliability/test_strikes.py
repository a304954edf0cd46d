"""How many workers one request may take down."""

from array import array
from unittest.mock import Mock

import pytest

from router.backends.local import LocalBackend
from router.core.messages import Sampling
from router.core.request import Caller, Generate, Request
from router.dispatch.live import MOST_ATTEMPTS, LiveRequest


@pytest.mark.parametrize(("resumable_tokens", "attempts", "resumes"), [(0, 3, 0), (1000, MOST_ATTEMPTS, 9)])
async def test_only_tokens_that_are_kept_clear_a_request_of_suspicion(resumable_tokens, attempts, resumes):
    body = Generate(array("I", [1]), Sampling(max_tokens=500), False, resumable_tokens)
    live = LiveRequest(Mock(workers=range(8), backend_type=LocalBackend), Request(body, Caller()), Mock())
    while live.ended_s is None:
        live.lease(Mock())
        live.progress.ids.extend([7] * 5)
        live.output(None, 5)
        live.lost("it crashed")
    assert "may be the cause" in live.error.message
    assert (len(live.workers), live.resumes) == (attempts, resumes)
