"""The Python API, called from several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import silotune
from tests import jobs


def test_threads_train_and_predict_as_each_would_alone(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"), privacy={"mechanism": "none"})

    def train(name):
        return silotune.run(job, overrides=[f"seed={len(name)}"], out=tmp_path / name).folder

    def predict(run):
        return silotune.predict(run, ["severe chest", "the patient has mild fever today"])

    alone = [predict(train(name)) for name in ("a", "aa")]
    assert alone[0] != alone[1]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(train, ("b", "bb")))
        assert list(pool.map(predict, runs * 20)) == alone * 20
