"""Run as a script, inside a new network namespace: one line of shell, with no way to another host."""

import socket
import subprocess
import sys

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
# Ray probes cloud metadata addresses when it starts.
assert [name for _, name in socket.if_nameindex()] == ["lo"], "refusing to start Ray outside a loopback-only namespace"
sys.exit(subprocess.run(sys.argv[1], shell=True, check=False).returncode)
