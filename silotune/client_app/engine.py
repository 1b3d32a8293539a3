"""Telling Flower's simulation engine from a real SuperNode."""

import sys


def in_simulation_engine() -> bool:
    """The engine runs ClientApps in Ray actors, on the operator's own files. A real SuperNode never does, even if it
    was given a `partition-id`."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized() and ray.get_runtime_context().get_actor_id() is not None
