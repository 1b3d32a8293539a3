"""Job files as users of the release wrote them. Run as a script under the release's code, it writes digests.json."""

from pathlib import Path
from tempfile import TemporaryDirectory

import silotune

SNAPSHOT = Path(__file__).with_name("digests.json")

CLASSES = 'model = "example/encoder"\nlabels = ["routine", "urgent"]\n'
SITES = "sites = {north = {epsilon = 2}, south = {epsilon = 2.0}, east = {epsilon = 2}}\n"
JOBS = {
    "minimal": CLASSES + SITES,
    "rounds": CLASSES + SITES + "rounds = 3",
    "default-rounds": CLASSES + SITES + "rounds = 10",
    "no-privacy": CLASSES + SITES + 'rounds = 2\nstrategy = "fedavg"\nprivacy.mechanism = "none"',
    "head": CLASSES + SITES + 'rounds = 2\ntraining.mode = "head"',
    "full": CLASSES + SITES + 'rounds = 2\ntraining.mode = "full"\nprivacy.mechanism = "none"',
    "secure-sum": CLASSES + SITES + 'rounds = 4\nstrategy = "ffa-lora"\nserver.secure_sum = true',
    "weight-noise": CLASSES + SITES + 'rounds = 2\nstrategy = "fedsvd"\nprivacy.mechanism = "weight-noise"',
    "powerdp": CLASSES + SITES + 'rounds = 5\nstrategy = "fedpower"\nprivacy.mechanism = "powerdp"',
    "powerdp-unit": CLASSES
    + SITES
    + """
        rounds = 5
        strategy = "fedpower"
        privacy.mechanism = "powerdp"
        privacy.powerdp = {level = "unit", noise = "output", clip_norm = 0.5, sample_rate = 0.2, factor_norm = 2}
    """,
    "multi-label": """
        model = "example/encoder"
        task = "multi-label"
        labels = ["fièvre", 1, true]
        rounds = 2
        privacy.epsilon = 3
        data = {text = "{note}", labels = ["fièvre"], delimiter = "tab", filter = {ward = 3}}
        sites = {"zürich" = {}, north = {}}
    """,
    "generation": SITES
    + """
        model = "example/decoder"
        task = "generation"
        rounds = 6
        defences = {goldfish = 4, goldfish_context = 5, gradient_clip = 1, weight_noise = 0.001, neftune = 5}
        feedback = {metric = "rouge_l", threshold = 0.3, source = "sites"}
        evaluation = {metrics = ["label_accuracy", "toxicity"], answers = 20, max_new_tokens = 16, budget_share = 0.2}
    """,
    "tuned": CLASSES
    + """
        format = 1
        dataset = "notes"
        rounds = 7
        seed = 11
        validation = "public.csv"
        feedback = {threshold = 0.8, floor = 0.6}
        domains = {psychiatry = {epsilon = 0.5}}
        sites = {south = {domain = "psychiatry"}, north = {epsilon = 1.5}, east = {}}
        lora = {rank = 4, alpha = 6, target_modules = ["query", "value"], layers = 2}
        [privacy]
        epsilon = 4
        delta = 1e-6
        clip_norm = 0.3
        max_rows_per_unit = 2
        scales = {depth = [1, 0.5], a = 2, b = 0.8, head = 0.5}
        [training]
        pooling = "native"
        optimizer = "sgd"
        learning_rate = 0.01
        head_learning_rate = 1
        momentum = 0.9
        weight_decay = 0.01
        schedule = "cosine"
        warmup = 0.1
        batch_size = 32
        batch_share = 0.1
        local_steps = 3
        proximal_mu = 0.01
        class_weights = {urgent = 3, routine = 1}
        max_length = 64
        keep = "both"
        [server]
        optimizer = "adam"
        learning_rate = 0.02
        fraction = 0.67
        quorum = 2
        timeout = 60
        evaluate_every = 2
        wire_dtype = "float16"
    """,
}


def spec_of(name, folder):
    (folder / "job.toml").write_text(JOBS[name], encoding="utf-8")
    return silotune.load_job(folder / "job.toml").spec()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        specs = {name: spec_of(name, Path(scratch)) for name in JOBS}
    lines = [f'"{name}": {{"digest": "{s.digest}", "spec": {s.model_dump_json()}}}' for name, s in specs.items()]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
