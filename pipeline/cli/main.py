"""The entry point. Commands import what they need when they run, so that `--help` is quick."""

import gc
import io
import os
import sys

import click

from pipeline import __version__
from pipeline.cli import ask, history, operate, roles, setup
from pipeline.cli.terminal import warn
from pipeline.model.base import Fault


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="fleetscale")
def cli() -> None:
    """Why work is pending in a fleet of Kubernetes clusters, and how many nodes each pool needs.

    \b
    Examples:
      fleetscale demo                   a simulated fleet, in about 15 seconds
      fleetscale explain                why pods wait in your current cluster
      fleetscale savings                the nodes and money that could go there
      fleetscale init > config.yaml     a starting config
      fleetscale run --config config.yaml

    Most flags have a variable, such as FLEETSCALE_CONFIG for --config.
    """


for module in (ask, roles, history, operate, setup):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    # Our arrays are small; a BLAS thread pool would only slow the start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="fleetscale")
    except Fault as fault:
        sys.stdout.flush()
        warn(str(fault))
        sys.exit(fault.exit_status)
    finally:
        gc.freeze()  # Otherwise Python would take every table apart, pod by pod, before it exits.
