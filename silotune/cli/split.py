"""`silotune split`."""

from silotune.cli.options import group

commands = group("Train against a remote server, for a clinic that cannot hold the model.")
