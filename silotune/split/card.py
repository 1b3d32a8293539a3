"""The model card of an adapter that split learning made."""

from silotune.schema.split import SplitJob
from silotune.schema.split_run import NO_GUARANTEE
from silotune.training.architecture import Architecture
from silotune.training.portable import head_arguments


def model_card(job: SplitJob) -> str:
    kind = "AutoPeftModelForCausalLM" if job.traits.generates else "AutoPeftModelForSequenceClassification"
    labels = ', dtype="float32"' if job.traits.generates else f", {head_arguments(Architecture.of(job.recipe))}"
    use = f'```python\nfrom peft import {kind}\n\nmodel = {kind}.from_pretrained("adapter"{labels})\n```'
    if job.training.mode == "full":
        use = "These are changes to the model's own weights. `silotune export --merged` writes a whole model."
    return (
        "# A model tuned by split learning\n\n"
        f"Silotune trained it for {job.task}, with the defence `{job.defence.mode}`. `silotune.json` names its base "
        "model and any labels.\n\n"
        f"## Privacy\n\n{NO_GUARANTEE} The weights are not differentially private either, and may give away the "
        f"training text.\n\n## Use\n\n{use}\n"
    )
