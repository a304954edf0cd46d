"""The `trtllm-router` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from typing import Any

import click

from router import __version__
from router.cli import operate, serve, simulate, verify
from router.core.errors import SetupError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(str(error)) from error

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="trtllm-router")
def main() -> None:
    """One Triton- and OpenAI-compatible endpoint for all the GPUs of a host."""


for command in (serve.serve, serve.check, serve.doctor, *operate.COMMANDS, verify.verify, simulate.simulate):
    main.add_command(command)
