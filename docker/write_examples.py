"""Write the compose files in this folder, from the code that writes a user's own."""

from pathlib import Path

from silotune.deploy import compose
from silotune.schema.deployment import Coordinator


def examples() -> dict[str, str]:
    coordinator = Coordinator(address="flower.example.org:8443", listen="0.0.0.0:8443")
    mounts = [
        compose.Mount("/srv/exports/notes.csv", "/srv/exports/notes.csv"),
        compose.Mount(compose.WORK, "."),
        compose.Mount(f"{compose.WORK}/state", "./state", read_only=False),
    ]
    return {
        "compose.coordinator.yaml": compose.coordinator_file(coordinator, compose.IMAGE_USER),
        "compose.hospital.yaml": compose.hospital_file(compose.IMAGE_USER, mounts, gpu=True),
        "compose.demo.yaml": compose.demo_file(),
    }


if __name__ == "__main__":
    for name, text in examples().items():
        Path(__file__).with_name(name).write_text(text)
