"""The commands that lead from a file to a job."""

from silotune.cli.options import group

commands = group("")
