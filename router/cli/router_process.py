"""python -m router.cli.router_process CONTROL_SOCKET: the router, as the supervisor runs it."""

import asyncio
import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from functools import partial

import uvloop

from router.api.access import Gate
from router.api.admin import Admin
from router.cli import wiring
from router.cli.gc_policy import keep_memory
from router.cli.listeners import listening
from router.control import Changed, Listening, Refused, Reload, Reloaded, Setup, ToRouter
from router.core.errors import Code, RequestError, SetupError, invalid
from router.dispatch.service import Service
from router.link import Link
from router.logs import set_up_logging
from router.observe.observer import Observer
from router.observe.pages import Pages

log = logging.getLogger("router")

_ATTACH_S = 1.0


class Router:
    def __init__(self) -> None:
        self._link: Link[ToRouter] = Link(ToRouter, self._receive)
        self._orders: asyncio.Queue[ToRouter] = asyncio.Queue()
        self._reloads: asyncio.Queue[asyncio.Future[str | None]] = asyncio.Queue()
        open_pool = partial(wiring.open_pool, self._link.send, lambda live: self._observer.observe(live))
        self._service = Service(open_pool, self._link.send)
        self._observer: Observer = Observer(self._service)

    async def run(self, control_path: str) -> None:
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        await self._link.connect(control_path)
        orphaned = asyncio.create_task(self._link.closed.wait())
        orphaned.add_done_callback(lambda task: task.cancelled() or os._exit(1))  # frees the ports at once
        while not isinstance(setup := await self._orders.get(), Setup):
            pass
        set_up_logging(setup.plan.config.log)
        try:
            await self._serve(setup, stop)
        except SetupError as error:
            self._link.send(Refused(str(error)))
            await asyncio.sleep(0.1)  # lets the supervisor read it before it sees us exit
            if setup.processes:  # it is a restart, so the supervisor just tries again
                log.error("%s", error)

    async def _serve(self, setup: Setup, stop: asyncio.Event) -> None:
        service = self._service
        await service.apply(setup)
        obeying = asyncio.create_task(self._obey())
        await self._attach({process.worker for process in setup.processes if process.state == "ready"})
        http, rpc = wiring.inference_apis(Gate(service, self._observer.metrics.refused))
        admin = Admin(service, setup.admin_token, self._reload)
        pages = admin.routes() + Pages(self._observer).routes(admin)
        async with self._observer.running(setup.plan), listening(service.config, http, rpc, pages):
            keeping = asyncio.create_task(keep_memory(lambda: sum(len(one.requests) for one in service.pools.values())))
            self._link.send(Listening())
            await stop.wait()
            keeping.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(service.finish("shutting down"), service.config.shutdown_grace_s)
            service.close(RequestError(Code.UNAVAILABLE, "the router shut down before the answer ended"))
        obeying.cancel()

    async def _attach(self, ready: set[str]) -> None:
        """A restarted router finds its workers before its clients find it."""
        for _ in range(int(_ATTACH_S / 0.01)):
            if all(worker.load for name, worker in self._service.workers.items() if name in ready):
                return
            await asyncio.sleep(0.01)

    def _receive(self, messages: list[ToRouter]) -> None:
        for message in messages:
            self._orders.put_nowait(message)

    async def _obey(self) -> None:
        while True:
            match await self._orders.get():
                case Changed(process):
                    self._service.follow(process)
                    self._observer.events.look()
                case Reloaded(error):
                    self._reloads.get_nowait().set_result(error)
                case Setup() as setup:
                    try:
                        await self._service.apply(setup)
                        self._observer.events.note("The config was reloaded")
                        self._link.send(Listening())
                    except SetupError as error:
                        self._link.send(Refused(str(error)))
                    except Exception as error:  # the supervisor waits for an answer
                        log.exception("the new config could not be applied")
                        self._link.send(Refused(repr(error)))

    async def _reload(self) -> None:
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._reloads.put_nowait(outcome)
        self._link.send(Reload())
        if error := await asyncio.shield(outcome):
            self._observer.events.note(f"A new config was refused: {error}", "bad")
            raise invalid(f"the new config was refused, and the old one stays: {error}")


def main(control_path: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (most_files, most_files)
        )  # the usual 1,024 is a hidden cap on streams
    uvloop.run(Router().run(control_path))


if __name__ == "__main__":
    main(sys.argv[1])
