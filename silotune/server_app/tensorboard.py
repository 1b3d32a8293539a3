"""Each round's figures, for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from silotune.io.extras import require_extra
from silotune.schema.run import Round


def check_tensorboard() -> None:
    require_extra("tensorboard", "tensorboard", "`tensorboard = true`")


@contextmanager
def round_log(folder: Path | None, first_round: int) -> Iterator[Callable[[Round], None]]:
    if folder is None:
        yield lambda result: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def log(result: Round) -> None:
        scores = {name: site.metrics for name, site in result.sites.items()} | {"(validation)": result.validation}
        values = {f"{key}/{name}": v for name, each in scores.items() if each for key, v in each.measured().items()}
        values |= {f"budget_used/{name}": site.budget_used for name, site in result.sites.items() if site.budget_used}
        for tag, value in (values | {"noise_factor": result.noise_factor, "seconds": result.seconds}).items():
            writer.add_scalar(tag, value, result.round)
        writer.flush()

    with SummaryWriter(str(folder), purge_step=first_round) as writer:
        yield log
