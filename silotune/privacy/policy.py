"""Whether a site permits a job. The answer depends on the job and the site file alone; no data is open yet."""

from silotune.errors import RefusalError
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.job import sites_per_round
from silotune.schema.settings import ScorePolicy
from silotune.schema.site import Dataset, Population, Site
from silotune.schema.spec import JobSpec


def admit(spec: JobSpec, site: Site) -> Dataset:
    """The data set that the job may train on. Raises `RefusalError`, naming the rule, otherwise."""
    policy, privacy = site.policy, spec.privacy
    if site.name not in spec.budgets:
        raise RefusalError("site", f"The job does not list the site '{site.name}'. Add [sites.{site.name}].")
    if missing := [f"`{key}`" for key in policy.required_fields if key not in spec.claims]:
        raise RefusalError("required_fields", f"This site needs the job's {' and '.join(missing)}. Add it to the job.")
    if spec.dataset not in site.datasets:
        raise RefusalError("dataset", f"This site has no data set '{spec.dataset}'. Ask it for the name.")
    if spec.model not in policy.models:
        raise RefusalError("models", f"The model '{spec.model}' is not permitted. Ask the site to list it.")
    if privacy.mechanism not in policy.mechanisms:
        raise RefusalError("mechanisms", f"The mechanism '{privacy.mechanism}' is not permitted. Use 'dp-sgd'.")
    if spec.training.mode == "full" and not policy.full_fine_tuning:
        raise RefusalError("full_fine_tuning", 'Full fine-tuning is not permitted. Use mode = "lora".')
    if policy.require_secure_sum and not spec.server.secure_sum:
        raise RefusalError("require_secure_sum", "This site needs a secure sum. Set `secure_sum` under [server].")
    if spec.server.secure_sum and mechanism_of(spec).trusts_server:
        raise RefusalError("secure_sum", "Under `powerdp` no update is masked. Remove `secure_sum`, or use 'dp-sgd'.")
    cohort = sites_per_round(spec.server.fraction, len(spec.budgets))
    if spec.server.secure_sum and cohort < policy.min_cohort:
        raise RefusalError(
            "min_cohort", f"A round has {cohort} sites, and a secure sum needs {policy.min_cohort} here. Add sites."
        )
    dataset = site.datasets[spec.dataset]
    if mechanism_of(spec).shares_noise:
        _check_assumption(spec, site.populations[dataset.population])
    # Were columns found by default, the job's labels would choose which ones are read.
    if not dataset.maps(spec.task):
        raise RefusalError("task", f"The data set's columns are not mapped for {spec.task}. Ask the site to map them.")

    limits: list[tuple[str, str, float, float]] = [
        ("max_rank", "rank", spec.lora.rank, policy.max_rank),
        ("max_steps", "number of steps", spec.site_rounds * spec.training.local_steps, policy.max_steps),
        ("max_length", "max_length", spec.training.max_length, policy.max_length),
    ]
    if score_policy(spec, site) != "none" and spec.evaluation.wanted():
        limits.append(("max_length", "max_new_tokens", spec.evaluation.max_new_tokens, policy.max_length))
        for scorer in spec.evaluation.scorers().values():
            if scorer not in policy.scorers:
                raise RefusalError("scorers", f"The scorer '{scorer}' is not permitted. Ask the site to list it.")
    epsilon = spec.budgets[site.name]
    if mechanism_of(spec).needs_epsilon:
        if epsilon is None:
            raise RefusalError("epsilon", f"The job gives the site '{site.name}' no epsilon. Set one.")
        lifetime = site.populations[dataset.population].lifetime_epsilon
        limits.append(("max_epsilon", "epsilon", epsilon, min(policy.max_epsilon or lifetime, lifetime)))
        limits.append(("max_delta", "delta", privacy.delta, policy.max_delta))
    for rule, what, asked, most in limits:
        if not asked <= most:
            raise RefusalError(rule, f"The job's {what} is {asked:g}, and this site permits {most:g}. Lower it.")
    return dataset


def approving_rule(spec: JobSpec, site: Site) -> str | None:
    """The key of the policy that lets a job through with no person's decision, if one does."""
    policy, epsilon = site.policy, spec.budgets[site.name]
    if epsilon is not None and epsilon <= (policy.approve_up_to or 0) and mechanism_of(spec).approves_automatically:
        return "approve_up_to"
    return "approval" if policy.approval == "automatic" else None


def score_policy(spec: JobSpec, site: Site) -> ScorePolicy:
    """How scores leave the site in this job. Noisy ones need a budget to be charged to."""
    unaccounted = site.policy.evaluation == "noisy" and not mechanism_of(spec).noisy_scores
    return (
        "none" if unaccounted or spec.statistics or site.datasets[spec.dataset].test is None else site.policy.evaluation
    )


def isolates_rows(spec: JobSpec, site: Site) -> bool:
    """Whether, in this job, no row's arithmetic may depend on another row."""
    return mechanism_of(spec).isolates_rows and site.policy.arithmetic == "isolated"


def _check_assumption(spec: JobSpec, population: Population) -> None:
    """A site that has not said otherwise counts all the others as dishonest."""
    others, assumed = len(spec.budgets) - 1, spec.privacy.dishonest_sites or 0
    if assumed < (own := min(population.dishonest_sites or others, others)):
        fix = "" if population.dishonest_sites else ", or ask the site to set `dishonest_sites` for its population"
        raise RefusalError(
            "dishonest_sites",
            f"The job allows for {assumed} of the other sites being dishonest, and this site for {own}. "
            f"Raise `privacy.dishonest_sites`{fix}.",
        )
