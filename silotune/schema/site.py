"""A hospital's site.toml: where its data is, and what it permits. The defaults are the strict ones."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from silotune.io.files import full_path
from silotune.schema.audit import Canaries
from silotune.schema.base import Count, Delta, Epsilon, Name, Strict, added
from silotune.schema.columns import Columns
from silotune.schema.deployment import Address, split_address
from silotune.schema.messages import RosterKey
from silotune.schema.settings import Compute, MechanismName, ScorePolicy
from silotune.schema.spec import Claim, JobSpec

_LOOPBACK, _EVERY_ADDRESS = ("127.0.0.1", "localhost", "::1"), ("0.0.0.0", "::")


class Population(Strict):
    """The patients behind one or more data sets. All that is spent on them adds up."""

    epsilon: Epsilon | Literal["unlimited"] = Field(
        description="The lifetime budget, over all jobs. A simulation that sets none has `unlimited`."
    )
    delta: Delta = Field(1e-5, description="The delta of the lifetime guarantee.")
    unit: str = Field(
        "patient", description="What the data sets' `unit` columns identify. Use `row` if they have no such column."
    )
    dishonest_sites: Count | None = added(
        None,
        "Let `shared-noise` assume that no more than this many of the roster's sites are ever dishonest. "
        "The lifetime budget then rests on that assumption for good. If it is unset, all count as "
        "dishonest.",
    )
    epsilon_if_all_collude: Epsilon | None = added(
        None, "With `dishonest_sites`: a second lifetime budget, which holds whatever the other sites do."
    )

    @field_validator("epsilon", mode="plain")
    @classmethod
    def _one_error_for_a_number(cls, given: Any) -> Any:
        return given if given == "unlimited" else TypeAdapter(Epsilon).validate_python(given, strict=True)

    @property
    def lifetime_epsilon(self) -> float:
        return math.inf if self.epsilon == "unlimited" else self.epsilon

    @model_validator(mode="after")
    def _second_budget_is_larger(self) -> Self:
        if (self.epsilon_if_all_collude or math.inf) < self.lifetime_epsilon:
            raise ValueError("`epsilon_if_all_collude` is the weaker bound, so it cannot be below `epsilon`. Raise it.")
        return self


class Dataset(Columns):
    train: str = Field(description="The training file.")
    test: str | None = Field(None, description="The held-out file.")
    population: Name = Field(description="The population whose budget this data set draws on.")
    size: Count = Field(
        description="The declared number of units. It is public, so use a round figure and not the true count."
    )
    rows: str | None = Field(
        None, description="A file that lists which rows of the two files to use. Simulations write it."
    )
    pooled_with: list[Name] = Field(
        [], description="Other data sets to train on as well, with no privacy. Comparisons use this."
    )
    canaries: Canaries | None = None


class Policy(Strict):
    models: list[str] = Field(description="Model ids or folders that a job may name.")
    max_epsilon: Epsilon | None = Field(
        None, description="The largest budget for one job. It is the lifetime budget if unset."
    )
    max_delta: Delta = Field(1e-5, description="The largest delta for one job.")
    mechanisms: list[MechanismName] = Field(
        ["dp-sgd"],
        description="The mechanisms that a job may use. `shared-noise` also needs the population's `dishonest_sites`. "
        "`powerdp` trusts the server. `weight-noise` and `none` void the guarantee.",
    )
    evaluation: ScorePolicy = Field(
        "none",
        description="Whether scores on the held-out file may leave. `noisy` scores are charged to the budget. "
        "`releasable` scores are exact, and no guarantee covers them.",
    )
    scorers: list[str] = Field([], description="Models that a job may name for BERTScore and toxicity.")
    arithmetic: Literal["isolated", "batched"] = Field(
        "isolated",
        description="`isolated` keeps one patient's rows from affecting how another's are rounded. `batched` does "
        "not, and so trusts the server not to send weights that magnify rounding errors.",
    )
    full_fine_tuning: bool = Field(
        False, description="Permit jobs that train every weight. Their updates show which words occur in the records."
    )
    max_rank: Count = Field(64, description="The largest LoRA rank that a job may use.")
    max_steps: Count = Field(10_000, description="The most steps that one job may take.")
    max_length: Count = Field(4096, description="The most tokens that one example or generated answer may have.")
    approval: Literal["manual", "automatic"] = Field(
        "manual", description="With `manual`, each run of a job waits for a person to approve it."
    )
    approve_up_to: Epsilon | None = Field(None, description="`dp-sgd` jobs with at most this epsilon need no approval.")
    required_fields: list[Claim] = added([], "Refuse a job that does not state these.")
    require_secure_sum: bool = Field(False, description="Refuse jobs that show the server this site's own update.")
    min_cohort: int = Field(3, ge=2, description="The fewest sites that a secure sum may have, including this one.")


class Connection(Strict):
    """Where `silotune site start` connects."""

    address: Address = Field(description="The federation's gateway, as `host:port`.")
    ca: str = Field("ca.crt", description="The certificate of the federation's CA. No other is trusted.")
    proxy: str | None = Field(
        None, pattern=r"^https?://\S+$", description="An outbound HTTP proxy. If it is unset, `HTTPS_PROXY` applies."
    )


class Console(Strict):
    """With this table, `silotune site start` also serves the privacy officer's page."""

    listen: Address = Field(
        "127.0.0.1:8470",
        description="Where the console listens, as `host:port`. An address that other machines can reach needs TLS.",
    )
    certificate: str | None = Field(None, description="For TLS: the certificate and its chain, in PEM.")
    key: str | None = Field(None, description="For TLS: the certificate's private key, in PEM.")
    hosts: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9.:-]+$")]] = Field(
        [], description="The names by which browsers reach it, besides that in `listen`."
    )

    @property
    def names(self) -> list[str]:
        """All to which it answers. The first is the one to show."""
        host = split_address(self.listen)[0]
        own = [] if host in _EVERY_ADDRESS else [host, *(_LOOPBACK if host in _LOOPBACK else ())]
        return [name.lower() for name in (*self.hosts, *own)]

    @property
    def url(self) -> str:
        name, scheme = self.names[0], "https" if self.certificate else "http"
        return f"{scheme}://{f'[{name}]' if ':' in name else name}:{split_address(self.listen)[1]}/"

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("TLS needs both `certificate` and `key`. Set both under [console].")
        if split_address(self.listen)[0] not in _LOOPBACK and not self.certificate:
            raise ValueError(
                f"at {self.listen} passwords would cross the network in the clear. Set `certificate` and `key` under "
                "[console], or listen on 127.0.0.1."
            )
        if not self.names:
            raise ValueError("the console answers only to its own names. List them in `hosts` under [console].")
        return self


class Site(Strict):
    format: Literal[1] = Field(1, description="The version of this format.")
    name: Name = Field(description="The name by which jobs know this site.")
    ledger: str = Field("ledger.sqlite", description="The file that records all that the site has spent.")
    log: str | None = Field(
        None, description="The file that logs all that left the site. It is beside the ledger if unset."
    )
    keys: str = Field("keys", description="The folder of the site's private keys.")
    adapters: str = Field("adapters", description="The folder for the final adapters that the site receives.")
    log_causes: bool = Field(
        False, description="Log the text of errors, which may quote records. Simulated sites always do this."
    )
    roster: dict[Name, RosterKey] = Field({}, description="`{site = key}`: the other sites' keys, for a secure sum.")
    model_folders: dict[str, str] = Field({}, description="`{id = folder}`, for models that are held locally.")
    scorer_paths: dict[str, str] = Field({}, description="`{scorer = path}`: a local folder, or a Detoxify checkpoint.")
    connection: Connection | None = None
    console: Console | None = added(None)
    policy: Policy
    populations: dict[Name, Population]
    datasets: dict[Name, Dataset]
    compute: Compute = Compute()

    def model_source(self, model: str, folder: Path) -> str:
        """The id or folder to load for a job's model. `folder` is the site file's."""
        return str(full_path(self.model_folders[model], folder)) if model in self.model_folders else model

    @model_validator(mode="after")
    def _populations_exist(self) -> Self:
        for name, dataset in self.datasets.items():
            if dataset.population not in self.populations:
                raise ValueError(
                    f"[datasets.{name}] names the population '{dataset.population}', which has no budget. "
                    f"Add [populations.{dataset.population}] with its lifetime `epsilon`."
                )
            if dataset.pooled_with and (
                self.policy.mechanisms != ["none"] or set(dataset.pooled_with) - {*self.datasets}
            ):
                raise ValueError(
                    f"[datasets.{name}] has `pooled_with`, which takes the names of data sets here, and only under a "
                    'policy of mechanisms = ["none"]. Remove it.'
                )
            if dataset.canaries and "seed" not in dataset.canaries.model_fields_set:
                raise ValueError(f"[datasets.{name}.canaries] needs a `seed` that the operator cannot guess. Set one.")
            unit = self.populations[dataset.population].unit
            if (unit == "row") != (dataset.unit is None):
                fix = (
                    "Remove the data set's `unit`."
                    if dataset.unit
                    else f"Set `unit` to the column that names the {unit}."
                )
                raise ValueError(f"[datasets.{name}] must protect each {unit}, as its population does. {fix}")
        return self


class Participation(Strict):
    """Kept in the ledger from a run's first round, so that an audit need not take the operator's word for it."""

    format: Literal[1] = 1
    spec: JobSpec
    canaries: Canaries | None
    digest: str
    """Of the training examples, canaries included."""


class RowSelection(Strict):
    """A simulated site's share of its files, by row number."""

    format: Literal[1] = 1
    train: list[int]
    test: list[int]
