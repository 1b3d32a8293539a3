"""The tables of a job file that steer training."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from silotune.io.mistakes import DEVICE_PATTERN
from silotune.schema.base import Count, Delta, Epsilon, NonNegative, Positive, Share, Strict, added
from silotune.schema.metrics import Metric

MechanismName = Literal["dp-sgd", "shared-noise", "powerdp", "weight-noise", "none"]
Stage = Literal["centre", "head", "adapters", "calibration", "statistics"]
Strategy = Literal["domain-dp-fedavg", "fedavg", "fedpower", "ffa-lora", "fedsvd"]
ScorePolicy = Literal["none", "noisy", "releasable"]
Scale = Annotated[float, Field(ge=0.01, le=100)]
Rate = Annotated[float, Field(gt=0, le=1000)]
Norm = Annotated[float, Field(ge=1e-6, le=1e6)]

FROZEN_A: tuple[Strategy, ...] = ("ffa-lora", "fedsvd")


class Scales(Strict):
    """A tensor's noise scale is the product of the entries that apply to it."""

    depth: list[Scale] = Field(
        [1.0], min_length=1, description="The noise scales of equal bands of layers, from input to output."
    )
    a: Scale = Field(1.0, description="The noise scale of LoRA's A matrices.")
    b: Scale = Field(1.0, description="The noise scale of LoRA's B matrices.")
    head: Scale = Field(1.0, description="The noise scale of the classification head.")


class PowerDP(Strict):
    """Noise at a trusted server."""

    level: Literal["site", "unit"] = Field("site", description="Protect all of a site's data at once, or each unit.")
    noise: Literal["products", "paper", "input", "output"] = Field(
        "products", description="Where the noise is added. Every choice but `products` is a baseline for comparisons."
    )
    clip_norm: Norm = Field(1.0, description="One site's change in a round is scaled down to at most this norm.")
    sample_rate: Share | None = Field(
        None, description="At the level `unit`, the chance that a round uses a unit. It is 0.1 if unset."
    )
    iterations: int = Field(
        1, ge=1, le=20, description="The number of subspace iterations. Under `products`, each one adds noise."
    )
    factor_norm: Norm | None = Field(
        None,
        description="Under `output`, the largest norm of the factors. It is the square root of twice `clip_norm` if "
        "unset.",
    )

    @property
    def rate(self) -> float:
        return 1.0 if self.level == "site" else self.sample_rate or 0.1


class Privacy(Strict):
    mechanism: MechanismName = Field(
        "dp-sgd",
        description="How units are protected. `shared-noise` trusts most other sites, and `powerdp` trusts the "
        "server. `weight-noise` has no formal guarantee, and `none` gives no privacy.",
    )
    dishonest_sites: Count | None = added(
        None,
        "Under `shared-noise`, how many other sites may work with the server without breaking the "
        "guarantee. It is 1 if unset.",
    )
    epsilon: Epsilon | None = Field(
        None, description="The budget of each site that has no `epsilon` or `domain` of its own."
    )
    delta: Delta = Field(1e-5, description="The guarantee's delta.")
    clip_norm: Norm = Field(0.1, description="One unit's gradient is scaled down to at most this norm.")
    max_rows_per_unit: Count = Field(8, description="A step uses at most this many rows of one unit.")
    scales: Scales = Field(Scales(), description="Noise scales by layer and matrix.")
    powerdp: PowerDP = PowerDP()


class Lora(Strict):
    rank: int = Field(8, gt=0, le=1024, description="The rank of each adapter.")
    alpha: Positive | None = Field(
        None, description="Updates are scaled by alpha / rank. It is twice the rank if unset."
    )
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="Adapt only the linear layers whose names end in one of these. All are adapted if it is unset.",
    )
    layers: Count | None = Field(
        None, description="Adapt only this many layers, counted from the top. All are adapted if it is unset."
    )

    @property
    def scaling(self) -> float:
        return (self.alpha or 2.0 * self.rank) / self.rank


class Training(Strict):
    mode: Literal["lora", "head", "full"] = Field(
        "lora", description="`head` trains only the classification head. `full` trains every weight, with no guarantee."
    )
    pooling: Literal["auto", "native"] = Field(
        "auto",
        description="With `auto`, a BERT-style encoder classifies the mean of its tokens. `native` keeps the model's "
        "own way.",
    )
    optimizer: Literal["adam", "sgd"] = Field(
        "adam", description="The optimizer at the sites. It starts afresh in every round."
    )
    learning_rate: Rate = Field(
        3e-3, description="The learning rate of the adapters. Under `full` it is 0.0001 if unset."
    )
    head_learning_rate: Rate = Field(0.5, description="The learning rate of the classification head.")
    momentum: float = Field(0.0, ge=0, lt=1, description="SGD's momentum, or Adam's first beta.")
    weight_decay: NonNegative = Field(0.0, description="Decoupled weight decay, as in AdamW.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "linear", description="How the learning rate falls over the whole run."
    )
    warmup: float = Field(0.0, ge=0, lt=1, description="The share of the run over which the learning rate first rises.")
    batch_size: Count | None = Field(
        None,
        description="The expected number of units in a step. If unset, it is a fifth of the site's size, and at most "
        "512. It is a tenth in a classifier's stages and with `stages.fit_a`.",
    )
    batch_share: Share | None = Field(
        None,
        description="The batch as a share of each site's size, which suits unequal sites. `batch_size` overrides it.",
    )
    local_steps: Count = Field(4, description="The number of steps that a site takes in a round.")
    proximal_mu: NonNegative = Field(
        0.0, description="How strongly FedProx pulls a site towards the round's starting weights."
    )
    class_weights: dict[str, Scale] = Field(
        {}, description="Weights in the loss, as `{label = weight}`. Other labels weigh 1."
    )
    max_length: int = Field(256, ge=8, description="The most tokens that one example may have.")
    keep: Literal["start", "end", "both", "all"] = Field(
        "start", description="Which part of a longer text is kept. `all` reads it in windows, as entities always do."
    )

    @model_validator(mode="before")
    @classmethod
    def _gentler_when_full(cls, given: Any) -> Any:
        return {"learning_rate": 1e-4} | given if isinstance(given, dict) and given.get("mode") == "full" else given


class Stages(Strict):
    """Training in stages: each round is one noisy sum, and the server holds the optimizer."""

    adapter_share: float | None = Field(
        None,
        ge=0,
        le=0.9,
        description="The adapters' share of the budget. If unset, it is chosen from the sites' sizes and budgets.",
    )
    calibration_share: float = Field(
        0.0,
        ge=0,
        le=0.5,
        description="The share of the budget that is set aside for a last round that calibrates. If unset, it is 0.05 "
        "for yes-or-no labels and 0.01 for more classes. It is 0 in a job with a validation file, "
        "feedback or under 10 rounds.",
    )
    fit_a: bool = added(
        False,
        "For generation, fit LoRA's A to the model on built-in text, and choose the steps from the noise. "
        "If unset, it is true for a job that sets no optimizer and starts from no adapter.",
    )


class Defences(Strict):
    """Against memorization. None gives a formal guarantee, and none weakens one."""

    goldfish: int | None = Field(None, ge=2, description="Goldfish loss: leave one token in this many out of the loss.")
    goldfish_context: int = Field(
        13, ge=1, le=1024, description="The number of tokens whose hash decides whether one is left out."
    )
    gradient_clip: Norm | None = Field(
        None, description="Each step's whole gradient is scaled down to at most this norm."
    )
    weight_noise: Positive | None = Field(
        None, le=1, description="The standard deviation of Gaussian noise that is added to each round's update."
    )
    neftune: Positive | None = Field(
        None, le=1000, description="The size of NEFTune's noise on the token embeddings, which its paper calls alpha."
    )


class Server(Strict):
    optimizer: Literal["average", "adam"] = Field("average", description="What the server does with the mean update.")
    learning_rate: Rate | None = Field(
        None, description="The server's learning rate. If unset, it is 1 for `average` and 0.01 for `adam`."
    )
    fraction: Share = Field(1.0, description="The share of the sites that train in each round.")
    quorum: Count | None = Field(
        None,
        description="The number of updates that a round needs. If unset, more than half of the sites that were asked "
        "must answer.",
    )
    timeout: Positive = Field(3600.0, description="How many seconds to wait for the sites in each exchange.")
    evaluate_every: int = Field(
        1,
        ge=0,
        description="The number of rounds between evaluations at the sites. With 0 they evaluate only at the end.",
    )
    wire_dtype: Literal["float32", "float16"] = Field(
        "float32", description="The number format in which updates leave the sites."
    )
    secure_sum: bool = Field(False, description="Sites mask their updates, so that the server sees only their sum.")


class Feedback(Strict):
    """While the score is worse than the threshold, each round multiplies the noise by `factor`."""

    metric: Metric = Field("accuracy", description="The metric that is compared with the threshold.")
    threshold: float = Field(description="Noise is lowered after a round that scores worse than this.")
    factor: float = Field(0.9, gt=0, lt=1, description="The noise is multiplied by this each time that it is lowered.")
    floor: float = Field(0.5, ge=0.05, le=1, description="The noise never falls below this share of what was planned.")
    source: Literal["validation", "sites"] = Field(
        "validation",
        description="Whether to use the server's public validation file, or the scores that the sites release.",
    )
    statistic: Literal["mean", "worst", "spread"] = Field(
        "mean", description="How the scores are summed up. A larger spread counts as worse."
    )
    over: Literal["sites", "groups"] = Field(
        "sites", description="Whether to sum up the scores of the sites, or of the values of the `group` column."
    )


class Compute(Strict):
    """How a machine does the work. It never travels: each site and the server have their own."""

    device: str = Field(
        "auto",
        pattern=DEVICE_PATTERN,
        description="Where to compute. `auto` uses a CUDA GPU if there is one, and otherwise the CPU.",
    )
    precision: Literal["auto", "bf16", "fp32"] = Field(
        "auto",
        description="The number format of the frozen weights, or under `full` of the matrix products. `auto` uses "
        "bf16 where the hardware is fast at it.",
    )
    micro_batch_tokens: Count | None = Field(
        None,
        description="The number of tokens that go through the model at once. It is chosen for the device if unset.",
    )
    checkpointing: bool = Field(False, description="Recompute activations in the backward pass, to save memory.")
    quantize: Literal["none", "4bit"] = Field(
        "none", description="`4bit` stores the frozen weights as QLoRA does. It needs the extra `qlora`."
    )
    cache_mb: int = Field(
        2048,
        ge=0,
        description="The megabytes of memory for the outputs of frozen lower layers. Simulated sites share them.",
    )
    stream: bool = added(False, "Read the frozen lower layers from disk one at a time, and keep their outputs on disk.")
