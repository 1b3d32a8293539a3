"""FedPower and its relatives in a ServerApp of your own. The class decides the strategy, whatever the job file says.

Name this app as `serverapp` in pyproject.toml, and keep `silotune.client_app.app:app` as `clientapp`.
"""

from pathlib import Path

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from silotune import load_job
from silotune.strategies import FedPower, FedSVD, FFALoRA, PowerDP, SiteFedAvg

STRATEGIES = {"fedpower": FedPower, "ffa-lora": FFALoRA, "fedsvd": FedSVD}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    job, out = load_job(str(context.run_config["job"])), Path(str(context.run_config["out"]))
    strategy: SiteFedAvg
    if job.privacy.mechanism == "powerdp":
        strategy = PowerDP(job.spec(), ledger=out.with_suffix(".sqlite"))
    else:
        strategy = STRATEGIES[str(context.run_config["strategy"])](job.spec(), job.feedback)
    result = strategy.start(grid, strategy.initial_arrays(), num_rounds=job.rounds)
    np.savez(out, **{name: array.numpy() for name, array in result.arrays.items()})
