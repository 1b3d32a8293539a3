"""Each way in which shared noise is known to break, tried on a real site."""

import shutil

import numpy as np
import pytest
import torch

from silotune.client_app import handler, training_round
from silotune.privacy.keys import make_roster_key, roster_key
from silotune.privacy.plan import GRID, Plan
from silotune.privacy.secure_sum import Masks, public_key
from silotune.privacy.stream import SecureStream
from silotune.schema.messages import Attempt, Request
from silotune.training.weights import digest_of, digest_of_bytes
from tests.client_app.sharing import ADAPTER_ROUND, CENTRE_ROUND, HEAD_ROUND, NAMES, Sharing


@pytest.fixture
def sites(tmp_path, model_of):
    return Sharing(tmp_path, model_of("bert"))


@pytest.fixture
def total_is(monkeypatch):
    """Make every coordinate of the clipped sum this many clipping norms."""

    def fix(value):
        def total(site, plan):
            return torch.full((len(site.trained_here()),), value * plan.clip_norm, dtype=torch.float64)

        monkeypatch.setattr(training_round.TrainingRound, "clipped_total", total)

    return fix


def test_a_retry_has_fresh_noise_and_its_own_charge_and_only_masked_bytes_are_kept(sites, total_is):
    total_is(0.0)
    sites.ask()
    first, stored = sites.unmasked(), sites.north.ledger.path.read_bytes()
    assert sites.north.tensors["release"][:8].tobytes() in stored
    assert all((first[:8] * GRID).astype(kind).tobytes() not in stored for kind in ("i8", "f4", "f8"))
    sites.ask(number=2, cohort=NAMES[:4])
    assert (sites.unmasked() - first).var() == pytest.approx(2, rel=0.2)
    assert sites.north.charged() == 2


def test_a_retry_has_a_fresh_sample(sites, monkeypatch):
    samples, sample = [], Plan.sample

    def recorded(plan, units):
        samples.append(sample(plan, units))
        return samples[-1]

    monkeypatch.setattr(Plan, "sample", recorded)
    half = {"training": {"batch_share": 0.5}}
    sites.ask(job=half)
    sites.ask(job=half, number=2, cohort=NAMES[:4])
    first, second = ({unit[0].record.unit for unit in each} for each in samples)
    assert first != second


@pytest.mark.parametrize(("cohort", "dishonest", "honest"), [(5, 1, 4), (3, 1, 2), (5, 2, 3), (3, 2, 1), (3, 4, 1)])
def test_a_site_counts_only_on_those_of_the_cohort_that_must_be_honest(sites, total_is, cohort, dishonest, honest):
    total_is(1000.0)
    answer = sites.ask(cohort=NAMES[:cohort], job={"privacy": {"dishonest_sites": dishonest}})
    (event,) = answer.account.events
    assert sites.unmasked().mean() == pytest.approx(1000 * honest**0.5 / event.noise_multiplier, abs=0.2)
    assert event.if_all_collude.noise_multiplier == pytest.approx(event.noise_multiplier / honest**0.5)
    assert event.dishonest_sites == (dishonest if honest > 1 else None)


@pytest.mark.parametrize(("own", "least"), [(2, 2), (None, 4)])
def test_the_number_of_dishonest_sites_is_the_sites_own(tmp_path, model_of, own, least):
    sites = Sharing(tmp_path, model_of("bert"), populations={"ward": {"dishonest_sites": own}})
    assert sites.ask(job={"privacy": {"dishonest_sites": least - 1}}).rule == "dishonest_sites"
    assert sites.north.charged() == 0
    assert sites.ask(job={"privacy": {"dishonest_sites": least}}).steps == 1


def test_a_site_that_has_not_opted_in_refuses(tmp_path, model_of):
    assert Sharing(tmp_path, model_of("bert"), policy={"mechanisms": None}).ask().rule == "mechanisms"


def test_only_pinned_keys_count(sites, tmp_path):
    forged = public_key(make_roster_key(tmp_path / "server"))
    assert sites.ask(cohort=sites.roster | {"south": forged}).rule == "roster"
    assert sites.ask(cohort=sites.roster | {"invented": forged}).rule == "cohort"
    assert sites.north.charged() == 0


@pytest.mark.parametrize("epsilon", [0.3, 8.0])
@pytest.mark.parametrize("cohort", [3, 5])
def test_every_share_has_the_same_variance_whatever_the_budget_or_cohort(sites, total_is, epsilon, cohort):
    total_is(0.0)
    sites.ask(cohort=NAMES[:cohort], job={"sites": {"north": {"epsilon": epsilon}}})
    assert sites.unmasked().var() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("term", ["VARIANCE", "GRID", "layout", "kind"])
def test_sites_that_disagree_about_the_release_have_different_labels(sites, monkeypatch, term):
    sites.ask(HEAD_ROUND)
    agreed, slots = sites.label, handler.trained_slots
    if term == "layout":
        monkeypatch.setattr(handler, "trained_slots", lambda *given: slots(*given)[::-1])
    elif term == "kind":
        monkeypatch.setattr(handler, "stage_of", lambda request: "centre")
        monkeypatch.setattr(handler, "trained_slots", lambda architecture, spec, _: slots(architecture, spec, "head"))
    else:
        monkeypatch.setattr(handler, term, 2 * getattr(handler, term))
    sites.ask(HEAD_ROUND)
    assert sites.label != agreed


def test_sites_that_disagree_about_the_job_have_different_labels(sites, tmp_path):
    site, key, attempt = (
        sites.hospital.site,
        roster_key(tmp_path / "north/keys"),
        Attempt(number=1, cohort=sites.roster),
    )
    specs = (sites.spec({"privacy": {"dishonest_sites": dishonest}}) for dishonest in (1, 2))
    assert (
        len({Masks.of(Request(run="a" * 32, spec=spec, attempt=attempt), "", site, key).label for spec in specs}) == 2
    )


def test_the_same_bytes_as_other_types_are_another_model_with_another_label(sites):
    def halved(which):
        """Two tensors of one size: whichever is in half precision, the bytes are the same."""

        def edit(weights):
            names = [name for name in weights if "layer.0.attention.self.query" in name]
            kinds = ["f2" if at == which else "f4" for at in range(2)]
            filled = {
                n: np.frombuffer(b"<" * weights[n].size * int(k[1]), k) for n, k in zip(names, kinds, strict=True)
            }
            models.append(weights | {name: value.reshape(weights[name].shape) for name, value in filled.items()})
            return models[-1]

        return edit

    models, labels = [], set()
    for which in (0, 1):
        assert sites.ask(edit=halved(which)).steps == 1
        labels.add(sites.label)
    assert (len({*map(digest_of_bytes, models)}), len({*map(digest_of, models)}), len(labels)) == (1, 2, 2)


def test_the_rows_of_a_label_that_a_site_lacks_get_its_noise_too(tmp_path, model_of, total_is):
    total_is(0.0)
    sites = Sharing(tmp_path, model_of("bert"), datasets={"default": {"label": None, "labels": ["urgent"]}})
    sites.ask(HEAD_ROUND, job={"task": "multi-label", "labels": ["urgent", "fever"]})
    assert sites.unmasked()[32:64].std() > 0.4


@pytest.mark.parametrize("round_", [CENTRE_ROUND, HEAD_ROUND, ADAPTER_ROUND])
def test_only_rounding_and_masking_follow_the_noise(sites, monkeypatch, round_):
    seen, total, normal = {}, training_round.stage_total, SecureStream.normal

    def clipped(*given):
        seen["plan"], seen["total"] = given[-1], total(*given)
        return seen["total"].clone()

    monkeypatch.setattr(training_round, "stage_total", clipped)
    monkeypatch.setattr(SecureStream, "normal", lambda *given: seen.setdefault("noise", normal(*given)).clone())
    scaled = {"privacy": {"scales": {"a": 3.0, "head": 0.5}}, "training": {"learning_rate": 0.1, "batch_share": 0.9}}
    sites.ask(round_, job=scaled)
    gain = 2 / (seen["plan"].noise_multiplier * seen["plan"].clip_norm)
    assert seen["total"].abs().max() > 0
    np.testing.assert_allclose(sites.unmasked(), seen["noise"] + gain * seen["total"], rtol=0, atol=0.5001 / GRID)


@pytest.mark.parametrize("size", [1e6, 1e14, 1e30])
def test_no_refusal_depends_on_the_vector(sites, total_is, size):
    total_is(size)
    assert sites.ask().steps == 1


def test_a_label_gets_the_same_bytes_or_a_refusal(sites):
    sites.ask()
    first = sites.north.tensors["release"]
    sites.ask()
    assert (sites.north.tensors["release"].tobytes(), sites.north.charged()) == (first.tobytes(), 1)
    sites.ask(number=2)
    sites.ask()
    assert (sites.north.tensors["release"].tobytes(), sites.north.charged()) == (first.tobytes(), 2)
    sites.ask(number=3)
    assert (sites.ask().rule, sites.north.charged()) == ("label", 3)


def test_a_ledger_that_is_rolled_back_answers_no_label_twice(sites, tmp_path):
    sites.ask(CENTRE_ROUND)
    shutil.copy(sites.north.ledger.path, tmp_path / "older")
    sites.ask()
    shutil.copy(tmp_path / "older", sites.north.ledger.path)
    assert sites.ask().rule == "ledger"
    sites.hospital.restore()
    sites.hospital.pause(False)
    assert sites.ask().rule == "restored"
    assert [event.dishonest_sites for event in sites.north.ledger.events("ward")] == [1, 1]


def test_a_spent_site_sends_noise_alone_at_no_charge(sites, total_is):
    total_is(1000.0)
    assert [sites.ask(number=number).steps for number in range(1, 6)] == [1, 1, 1, 1, 0]
    assert (sites.unmasked().mean(), sites.unmasked().var()) == pytest.approx((0, 1), abs=0.2)
    assert sites.north.charged() == 4


def test_the_lifetime_names_its_condition_for_good_and_the_choice_is_logged(sites):
    sites.ask(CENTRE_ROUND)
    sites.ask(HEAD_ROUND)
    assert [entry.rule for entry in sites.hospital.log()[0] if entry.kind == "assumption"] == [
        "ward: dishonest_sites = 1"
    ]
    sites.files[0].write_text(sites.files[0].read_text().replace("dishonest_sites = 1", ""))
    (condition,) = sites.hospital.ledger().populations["ward"].conditions
    assert "only if at most 1 other site is dishonest" in condition
    assert sites.ask().rule == "dishonest_sites"
    assert sites.hospital.ledger().runs[0].epsilon_if_all_collude > 4


def test_a_second_lifetime_counts_the_sites_own_share_and_cannot_be_dropped(tmp_path, model_of):
    ward = {"epsilon": 3.0, "epsilon_if_all_collude": 3.5}
    sites = Sharing(tmp_path, model_of("bert"), populations={"ward": ward})
    account = sites.ask().account
    assert 2 < account.epsilon_if_all_collude <= 3.5
    assert account.lifetime_share == pytest.approx(1, abs=0.01)
    sites.files[0].write_text(sites.files[0].read_text().replace("epsilon_if_all_collude = 3.5", ""))
    assert sites.ask(number=2).rule == "population"


def test_a_second_lifetime_cannot_be_chosen_after_the_spending(sites):
    sites.ask()
    late = (
        sites.files[0].read_text().replace("dishonest_sites = 1", "dishonest_sites = 1\nepsilon_if_all_collude = 20.0")
    )
    sites.files[0].write_text(late)
    assert sites.ask(number=2).rule == "population"


def test_a_key_that_is_set_in_mid_run_changes_the_job_even_at_its_default(sites):
    sites.ask(HEAD_ROUND)
    assert sites.ask(job={"privacy": {"clip_norm": 0.1}}).rule == "job"


def test_a_job_in_stages_cannot_understate_its_rounds(sites):
    spec = sites.spec({})
    assert type(spec).model_validate_json(spec.model_dump_json()).digest == spec.digest
    with pytest.raises(ValueError, match="every site takes part in every round"):
        type(spec).model_validate_json(spec.model_copy(update={"site_rounds": 1}).model_dump_json())


def test_the_approval_gives_both_epsilons_and_the_condition(tmp_path, model_of):
    sites = Sharing(tmp_path, model_of("bert"), policy={"approval": "manual", "approve_up_to": 8.0})
    assert sites.ask(job={"stages": {"adapter_share": 0.0}}).rule == "approval"
    (request,) = sites.hospital.jobs()
    assert request.plan["Guarantee"] == (
        "epsilon 2, delta 1e-05, for each patient, if at most 1 other site is dishonest; epsilon 4.39 if all collude"
    )
    assert request.plan["Trusted"].startswith("The other sites in the roster must be trusted")
    assert "lifetime epsilon holds only if" in request.plan["Cost"]


def test_the_server_cannot_choose_a_division_that_was_not_approved_or_change_it_later(sites):
    open_ = {"stages": {"adapter_share": None}}
    assert sites.ask(job=open_, adapter_share=0.6).rule == "stages"
    assert sites.ask(job=open_, adapter_share=0.0).steps == 1
    assert sites.ask(job=open_, adapter_share=0.5, number=2).rule == "stages"
