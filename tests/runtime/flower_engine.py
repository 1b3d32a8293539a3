"""Run as a script, inside a network namespace that has only loopback: one `flwr run` of this repository."""

import socket
import subprocess
import sys

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
# Ray probes cloud metadata addresses when it starts, so it must have no way out.
assert [name for _, name in socket.if_nameindex()] == ["lo"], "refusing to start Ray outside a loopback-only namespace"
sys.exit(subprocess.run(["flwr", "run", ".", "--stream", "--run-config", sys.argv[1]], check=False).returncode)
