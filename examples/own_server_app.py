"""Silotune's strategy in a ServerApp of your own, driven by Flower's ordinary loop.

Name this app as `serverapp` in pyproject.toml, and keep `silotune.client_app.app:app` as `clientapp`. The job needs
only the model, the labels and each site's budget: the sites bring their own data and enforce their own limits.
"""

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from silotune import load_job
from silotune.strategies import DomainDPFedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    job = load_job(str(context.run_config["job"]))
    strategy = DomainDPFedAvg(job.spec(), job.feedback)
    result = strategy.start(grid, strategy.initial_arrays(), num_rounds=job.rounds)
    np.savez(str(context.run_config["out"]), **{name: array.numpy() for name, array in result.arrays.items()})
