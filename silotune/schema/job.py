"""The operator's job.toml."""

import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from silotune.errors import InputError, nearest
from silotune.schema.audit import Auditing, Canaries
from silotune.schema.base import Count, Epsilon, Name, Strict
from silotune.schema.columns import Columns, Split
from silotune.schema.combinations import conflict
from silotune.schema.metrics import Metric
from silotune.schema.settings import Compute, Feedback, ScorePolicy, Strategy
from silotune.schema.spec import JobSpec, Proposal
from silotune.schema.staging import with_stages
from silotune.schema.study import Compare

MAX_SITES = 1000
POOLED = "pooled"


class JobSite(Columns):
    """A site's budget, and in simulation its files. It may override any key of `[data]`."""

    train: str | None = Field(None, description="The training file, in a simulation.")
    test: str | None = Field(None, description="The held-out file, in a simulation.")
    epsilon: Epsilon | None = Field(None, description="This site's budget for the job.")
    domain: Name | None = Field(None, description="Take the budget from this table under `[domains]`.")
    size: Count | None = Field(None, description="The declared number of units. It is the true count if unset.")
    lifetime_epsilon: Epsilon | None = Field(
        None, description="A simulated site's lifetime budget. There is none if it is unset."
    )
    release: ScorePolicy = Field(
        "releasable", description="How scores leave a simulated site. It works like a real site's `policy.evaluation`."
    )
    max_train_units: Count | None = Field(None, description="Train on a seeded subset of this many units.")
    max_test_units: Count | None = Field(None, description="Evaluate on a seeded subset of this many units.")


class Domain(Strict):
    epsilon: Epsilon = Field(description="The budget of each site in this domain.")


class Validation(Columns):
    """Public data at the server. It may override any key of `[data]`, and inherits no `unit`, `group` or `join`."""

    file: str = Field(description="The file. It must hold nobody's private records.")
    metric: Metric | None = Field(
        None, description="The metric that picks the best round. It is the task's main metric if unset."
    )
    max_units: Count | None = Field(None, description="Use a seeded subset of this many units.")
    patience: Count | None = Field(None, description="Stop after this many rounds without a new best.")

    def columns(self, data: Columns) -> Columns:
        private = {"unit", "unit_pattern", "group", "join"}
        return self.over(Columns(**data.model_dump(exclude=private, exclude_unset=True)))


def _file_or_table(value: Any) -> Any:
    return {"file": value} if isinstance(value, str) else value


class Job(Proposal):
    strategy: Strategy = Field("domain-dp-fedavg", description="How the server combines the sites' adapters.")
    start_from: str | None = Field(None, description="A run folder or an adapter folder to start from.")
    holdout: float | None = Field(
        None, gt=0, lt=1, description="For tuning, score on this share of the training units, and open no test file."
    )
    data_seed: int = Field(0, ge=0, lt=2**32, description="The seed of `split`, `holdout` and the subsets of units.")
    only_site: Name | None = Field(None, description="Train at this site alone.")
    pooled: bool = Field(
        False, description="Train on all the sites' files in one place. This needs the mechanism `none`."
    )
    tensorboard: bool = Field(False, description="Also log each round to `tensorboard/` in the run folder.")
    keep_rounds: bool = Field(False, description="Keep the weights after every round, for `silotune audit`.")
    scorer_paths: dict[str, str] = Field(
        {}, description="Local copies of scorers for the server and simulated sites, written as in a site file."
    )
    data: Columns = Columns()
    sites: dict[Name, JobSite] = Field({}, max_length=MAX_SITES)
    split: Split | None = None
    domains: dict[Name, Domain] = {}
    validation: Annotated[Validation | None, BeforeValidator(_file_or_table)] = None
    feedback: Feedback | None = None
    compute: Compute = Compute()
    canaries: Canaries | None = None
    compare: Compare = Compare()
    audit: Auditing = Auditing()

    @model_validator(mode="before")
    @classmethod
    def _staged_by_default(cls, given: Any) -> Any:
        return with_stages(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _has_sites(self) -> Self:
        if not self.sites and not self.split:
            raise ValueError("the job has no sites. Add a [sites.NAME] table for each, or a [split] table.")
        if len({name.casefold() for name in self.sites}) < len(self.sites):
            raise ValueError("two sites' names differ only in case. Rename one.")
        if self.split and self.split.sites > MAX_SITES:
            raise ValueError(f"`split.sites` is above the limit of {MAX_SITES}. Lower it.")
        for name, site in self.sites.items():
            if self.split and (site.train or site.test or site.model_fields_set & set(Columns.model_fields)):
                raise ValueError(f"[sites.{name}] names files or columns, but [split] and [data] supply them here.")
            if site.domain is not None and site.epsilon is not None:
                raise ValueError(f"[sites.{name}] has both `epsilon` and `domain`. Keep one.")
            if site.domain is not None and site.domain not in self.domains:
                guess = nearest(site.domain, self.domains)
                fix = f"Did you mean '{guess}'?" if guess else f"Add [domains.{site.domain}] with its `epsilon`."
                raise ValueError(f"[sites.{name}] is in the unknown domain '{site.domain}'. {fix}")
        return self

    @model_validator(mode="after")
    def _fits_the_strategy(self) -> Self:
        if reason := conflict(self.strategy, self, self.feedback):
            raise ValueError(reason)
        if self.privacy.mechanism == "powerdp" and any(site.release == "noisy" for site in self.sites.values()):
            raise ValueError('noisy scores are charged beside DP-SGD only. Under `powerdp`, set release = "none".')
        if self.feedback and self.feedback.source == "validation" and not self.validation:
            raise ValueError('[feedback] needs a score. Add a public `validation` file, or set source = "sites".')
        if self.feedback and self.feedback.source == "sites" and self.server.evaluate_every == 0:
            raise ValueError("[feedback] from the sites needs their scores. Set `server.evaluate_every` to 1 or more.")
        if self.canaries and not self.traits.generates:
            raise ValueError(f"canaries are notes to recite, and {self.task} writes no text. Remove [canaries].")
        if self.pooled and (self.privacy.mechanism != "none" or self.only_site or self.feedback):
            raise ValueError(
                '`pooled` is a baseline with no privacy. Set mechanism = "none", and remove [feedback] and `only_site`.'
            )
        return self

    @model_validator(mode="after")
    def _has_one_way_to_calibrate(self) -> Self:
        released = self.stages and self.stages.calibration_share
        if released and (self.validation or self.feedback or not self.calibration.enabled):
            raise ValueError(
                "a calibration round cannot be combined with a validation file, feedback or "
                "`calibration.enabled = false`. Remove `stages.calibration_share`."
            )
        if self.calibration.has_target and not (released or self.validation):
            raise ValueError(
                "the job has nothing to choose a threshold on. Add a public `validation` file or train in stages, or "
                "remove [calibration] and use `silotune calibrate` afterwards."
            )
        return self

    @model_validator(mode="after")
    def _has_its_metrics(self) -> Self:
        known, feedback = self.traits.metrics, self.feedback
        for key in ("feedback", "validation", "compare"):
            metric = getattr(getattr(self, key), "metric", None)
            if metric and metric not in known:
                raise ValueError(f"a {self.task} job has no {metric}. Set `{key}.metric` to one of {', '.join(known)}.")
        if not feedback:
            return self
        from_sites = feedback.source == "sites"
        if not from_sites and feedback.over == "sites" and feedback.statistic != "mean":
            raise ValueError(
                f'one validation file has no {feedback.statistic} over sites. Set source = "sites" or over = "groups".'
            )
        if not from_sites and feedback.over == "groups" and self.validation and not self.validation.group:
            raise ValueError("[feedback] over groups needs a column of them. Set `group` under [validation].")
        return self

    @model_validator(mode="after")
    def _has_the_prompts_texts(self) -> Self:
        if not self.label_words:
            return self
        for site in self.sites.values() or [JobSite()]:
            paired = site.over(self.data).text_pair is not None
            if paired and not self.label_words.takes_pairs:
                raise ValueError("the data has a `text_pair`, but the prompt has no place for it. Add {text_pair}.")
            if self.label_words.takes_pairs and not paired:
                raise ValueError("the prompt has {text_pair}, but the data has none. Set `text_pair` under [data].")
        return self

    @property
    def first_columns(self) -> Columns:
        """The first site's columns, which stand for the job's when an adapter is used later."""
        return next(iter(self.sites.values()), JobSite()).over(self.data)

    @property
    def scores_its_start(self) -> bool:
        """Without label words a new classifier's head is zero, so its baseline is the majority class instead."""
        return self.traits.generates or self.start_from is not None or self.label_words is not None

    @property
    def steering_metrics(self) -> list[Metric | None]:
        """Those that feedback and validation ask for."""
        return [table.metric for table in (self.feedback, self.validation) if table]

    def site(self, name: str) -> JobSite:
        return self.sites.get(name, JobSite())

    def budget(self, name: str) -> float | None:
        """A site's epsilon for this job, or None without privacy."""
        if self.privacy.mechanism == "none":
            return None
        site = self.site(name)
        epsilon = self.domains[site.domain].epsilon if site.domain else site.epsilon or self.privacy.epsilon
        if epsilon is None:
            raise InputError(
                f"Site '{name}' has no budget. Set `epsilon` under [sites.{name}], or under [privacy] for all sites. "
                'To train without privacy, set mechanism = "none" under [privacy].'
            )
        return epsilon

    def spec(self, names: list[str] | None = None) -> JobSpec:
        """What the sites are sent. `names` defaults to the job's `[sites.*]` tables."""
        names = names or ([self.only_site] if self.only_site else list(self.sites))
        asked = sites_per_round(self.server.fraction, len(names))
        if (self.server.quorum or 0) > asked:
            raise InputError(f"`server.quorum` is {self.server.quorum}, but a round has only {asked} sites. Lower it.")
        feedback, every = self.feedback, self.server.evaluate_every
        scoring = self.evaluation.also(feedback.metric if feedback and feedback.source == "sites" else None)
        # Besides the rounds: the last one, the starting model, and a round that turns out to be the best or the last.
        evaluations = (self.rounds - 1) // every if every else 0
        evaluations += 1 + self.scores_its_start + bool(self.validation or feedback)
        budgets = {name: self.budget(name) for name in names}
        if self.privacy.mechanism == "powerdp" and len(set(budgets.values())) > 1:
            raise InputError(
                "`powerdp` adds one noise for all the sites, so larger budgets would go unused. Give them one epsilon."
            )
        return JobSpec(
            **{key: getattr(self, key) for key in Proposal.model_fields if key != "evaluation"},
            evaluation=scoring,
            budgets=budgets,
            site_rounds=math.ceil(self.rounds * asked / len(names)),
            noise_floor=feedback.floor if feedback else 1.0,
            evaluations=evaluations,
            earlier_adapter=self.start_from is not None,
            **self.under(self.strategy),
        )


def sites_per_round(fraction: float, sites: int) -> int:
    return max(1, round(fraction * sites))
