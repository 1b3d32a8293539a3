"""A site approves a digest, and binds a run to it. Another digest would void the approval and strand the run."""

import json
import tomllib

import pytest

from silotune.schema.spec import JobSpec
from tests.compat.digests import JOBS, SNAPSHOT, spec_of

RELEASED = json.loads(SNAPSHOT.read_text("utf-8"))
WITH_ROUNDS = [name for name, text in JOBS.items() if "rounds" in tomllib.loads(text)]


def stored(name):
    return JobSpec.model_validate_json(json.dumps(RELEASED[name]["spec"]))


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_spec_keeps_its_digest_also_when_it_is_sent_again(name):
    resent = JobSpec.model_validate_json(stored(name).model_dump_json())
    assert (stored(name).digest, resent.digest) == (RELEASED[name]["digest"],) * 2


@pytest.mark.parametrize("name", WITH_ROUNDS)
def test_a_job_file_that_sets_its_rounds_keeps_its_digest(name, tmp_path):
    spec = spec_of(name, tmp_path)
    # A site compares the specs themselves once a run has begun, and their difference says more than the digests'.
    assert spec.model_dump() == stored(name).model_dump()
    assert spec.digest == RELEASED[name]["digest"]
