from contextlib import suppress


def states(router):
    """Empty until the router listens."""
    assert router.process.poll() is None, router.log
    with suppress(OSError):
        return {worker["id"]: worker["state"] for worker in router.workers}
    return {}
