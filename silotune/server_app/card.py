"""The model card. It travels with the adapter, so it holds the guarantee and nothing counted in a site's data."""

import re

import jinja2

from silotune.privacy.mechanisms import mechanism_of, weakest_meaning
from silotune.schema.calibration import Calibration
from silotune.schema.job import Job
from silotune.schema.run import Summary
from silotune.server_app.generation_code import generation_code
from silotune.server_app.head_code import CALIBRATING, head_code
from silotune.server_app.prompt_code import prompt_code, without_peft
from silotune.tasks import task_named
from silotune.training.architecture import Architecture

_RECALIBRATED = (
    "**This copy was recalibrated on a file's exact labels. No guarantee covers the people in that file, so keep the "
    "copy with their records. What this card says of the earlier calibration no longer holds.**"
)
_TEMPLATE = """\
---
base_model: {{ job.model | tojson }}
library_name: peft
pipeline_tag: {{ pipeline }}
tags: [lora, federated-learning, silotune{{ ", differential-privacy" if proved }}]
---

# {{ {"lora": "LoRA adapter", "head": "Classification head", "full": "Full fine-tuning"}[job.training.mode] }} \
for {{ job.model | code }}

Trained with Silotune for {{ job.task }}, over {{ summary.rounds }} rounds at {{ summary.sites | length }} \
{{ "simulated " if summary.simulated }}site{{ "s" if summary.sites | length > 1 }}.
{% if job.labels %}
Labels, in order: {{ job.labels | map("code") | join(", ") }}.
{% endif %}
{% if job.range %}
Its values run from {{ job.range[0] }} to {{ job.range[1] }}.
{% endif %}
{% if job.traits.per_token %}
**It misses some entities.** Text that it has redacted is not anonymous until someone has checked it.
{% endif %}
{% if calibration %}
The probabilities are calibrated{{ ", and calibration.json has the thresholds" if calibration.thresholds }}.
{% endif %}
{% if job.label_words %}
Their scores are those of the words {{ label_words | map("code") | join(", ") }} in the prompt \
{{ job.label_words.prompt | code }}.
{% endif %}

## Privacy

{% if words.warning %}
**{{ words.warning }}**

{% endif %}
- What is protected: {{ words.protected }}
{% if proved %}
- From whom: {{ words.from_whom }}
- How strongly: {{ words.method }}
{% if meaning %}
- What that means: {{ meaning | plain }}
{% endif %}
{% endif %}

| Site | Guarantee |
|---|---|
{% for name, site in summary.sites.items() %}
| {{ name | code }} | {{ site.privacy.statement | cell }} |
{% endfor %}
{% if proved %}

The guarantee covers this run only. Other runs on the same people, tuning included, add to it, and it says nothing
about the data behind the base model.

{% for caveat in summary.caveats %}
- {{ caveat }}
{% endfor %}
{% endif %}
{% if summary.earlier %}

Training began from the adapter of these earlier runs. What they spent on the same people comes on top.

| Run | Site | Guarantee |
|---|---|---|
{% for each in summary.earlier %}
{% for name, spent in (each.spent or {"unknown": "not recorded; see that adapter's card"}).items() %}
| {{ (each.run or "unknown") | cell }} | {{ name | cell }} | {{ spent | cell }} |
{% endfor %}
{% endfor %}
{% endif %}

## Use

{% if job.training.mode == "full" %}
This is no PEFT adapter. Make a whole model of it with `silotune export --merged`, and load that with transformers.

{% endif %}
```python
{{ code }}
```
{% if chat %}

For a conversation, use the tokenizer's `apply_chat_template`. It neither cuts a long one nor guards against special
tokens that are spelt out in it.
{% endif %}
"""


def model_card(job: Job, summary: Summary) -> str:
    architecture = Architecture.of(job)
    encoder = architecture.encoder(job.training)
    plain, calibration = job.first_columns.is_plain_text, summary.calibration
    calibrating = CALIBRATING if calibration and calibration.scale else ""
    if job.traits.generates:
        code = generation_code(encoder, architecture.longest_input, plain)
    else:
        code = prompt_code(job.model, encoder, calibrating) or head_code(job, encoder, calibrating)
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters["code"] = _code
    environment.filters["cell"] = lambda text: _code(text).replace("|", "\\|")
    environment.filters["plain"] = lambda text: re.sub(r"([\\`*_\[\]<>&:@])", r"\\\1", " ".join(text.split()))
    card = environment.from_string(_TEMPLATE).render(
        job=job,
        summary=summary,
        proved=mechanism_of(job).accounted,
        words=mechanism_of(job).explain(next(iter(summary.sites.values())).privacy),
        meaning=weakest_meaning({name: site.privacy for name, site in summary.sites.items()}),
        calibration=calibration,
        chat=job.traits.generates and bool(architecture.tokenizer.chat_template) and not plain,
        pipeline="fill-mask" if architecture.form == "fill-mask" else task_named(architecture.form).pipeline,
        label_words=[word for _, word in architecture.words],
        code=code,
    )
    return merged_card(card) if job.training.mode == "full" else card


def _code(text: str) -> str:
    """A Markdown code span, in which a name cannot become a link or a tag."""
    text = " ".join(text.split())
    fence = "`" * (1 + max((len(run) for run in re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def recalibrated_card(card: str, calibration: Calibration) -> str:
    """The same card, for a copy with another calibration."""
    card = card.replace(CALIBRATING, "")
    if calibration.scale:
        card = re.sub(r"^(?=print\(logits)", CALIBRATING, card, flags=re.MULTILINE)
    before, title, after = re.split(r"(^# .*\n|\Z)", card, maxsplit=1, flags=re.MULTILINE)
    return card if _RECALIBRATED in card else f"{before}{title}\n{_RECALIBRATED}\n{after}"


def merged_card(card: str) -> str:
    """The same card, for the model with the adapter folded in."""
    # A whole model has its own head, and an error in loading that should not pass unnoticed.
    card = card.replace(", ignore_mismatched_sizes=True", "")
    card = without_peft(card).replace("library_name: peft", "library_name: transformers")
    card = card.replace("from peft import AutoPeftModelFor", "from transformers import AutoModelFor")
    return re.sub(r'(\(\s*)"adapter"', r'\1"model"', card.replace("AutoPeftModelFor", "AutoModelFor"))
