"""The model card. It travels with the adapter, so it holds the guarantee and nothing counted in a site's data."""

import json
import re

import jinja2

from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.job import Job
from silotune.schema.run import Summary
from silotune.server_app.prompt_code import prompt_code, without_peft
from silotune.training.architecture import Architecture

_PIPELINES = {"generation": "text-generation", "fill-mask": "fill-mask"}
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
{% endif %}

| Site | Guarantee |
|---|---|
{% for name, site in summary.sites.items() %}
| {{ name | code }} | {{ site.privacy.statement | code | replace("|", "\\\\|") }} |
{% endfor %}
{% if proved %}

The guarantee covers this run only. Other runs on the same people, tuning included, add to it, and it says nothing
about the data behind the base model.

{% for caveat in summary.caveats %}
- {{ caveat }}
{% endfor %}
{% endif %}

## Use

{% if job.training.mode == "full" %}
This is no PEFT adapter. Make a whole model of it with `silotune export --merged`, and load that with transformers.

{% endif %}
```python
{% if job.label_words %}
{{ prompt_code }}
{% else %}
from peft import AutoPeftModelFor{{ "CausalLM" if job.task == "generation" else "SequenceClassification" }}
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("adapter")
{% if job.task == "generation" %}
model = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
{% if chat %}
turns = [{"role": "user", "content": "your prompt"}]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt", return_dict=True)
{% else %}
inputs = tokenizer("your prompt{{ "" if plain else "\\\\n\\\\n" }}", return_tensors="pt")
{% endif %}
output = model.generate(**inputs, max_new_tokens=200, do_sample=False, eos_token_id={{ encoder.stop_ids | list }})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
{% else %}
model = AutoPeftModelForSequenceClassification.from_pretrained(
    "adapter", num_labels={{ job.labels | length }}, pad_token_id={{ pad }}, dtype="float32"
)
inputs = tokenizer({{ texts }}, truncation=True, return_tensors="pt")
print(model(**inputs).logits.{{ "sigmoid()" if job.task == "multi-label" else "softmax(-1)" }})
{% endif %}
{% endif %}
```
{% if job.training.keep == "both" and not job.label_words %}

Training kept both ends of a long text, which a stock tokenizer cannot do. `silotune predict` does.
{% endif %}
"""


def model_card(job: Job, summary: Summary) -> str:
    architecture = Architecture.of(job)
    encoder = architecture.encoder(job.training)
    columns = job.first_columns
    texts = '"your text"'
    if columns.text_pair:
        texts = json.dumps("first text\nsecond text") if encoder.joins_pairs else '"first text", "second text"'
    plain = columns.is_plain_text
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters["code"] = _code
    card = environment.from_string(_TEMPLATE).render(
        job=job,
        summary=summary,
        proved=mechanism_of(job).accounted,
        words=mechanism_of(job).explain(next(iter(summary.sites.values())).privacy),
        encoder=encoder,
        texts=texts,
        plain=plain,
        chat=bool(architecture.tokenizer.chat_template) and not plain,
        pipeline=_PIPELINES.get(architecture.form, "text-classification"),
        label_words=[word for _, word in architecture.words],
        prompt_code=prompt_code(job.model, encoder),
        pad=architecture.config.pad_token_id,
    )
    return merged_card(card) if job.training.mode == "full" else card


def _code(text: str) -> str:
    """A Markdown code span, in which a name cannot become a link or a tag."""
    text = " ".join(text.split())
    fence = "`" * (1 + max((len(run) for run in re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def merged_card(card: str) -> str:
    """The same card, for the model with the adapter folded in."""
    card = without_peft(card).replace("library_name: peft", "library_name: transformers")
    card = card.replace("from peft import AutoPeftModelFor", "from transformers import AutoModelFor")
    return card.replace("AutoPeftModelFor", "AutoModelFor").replace('"adapter"', '"model"')
