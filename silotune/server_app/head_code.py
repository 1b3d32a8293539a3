"""The model card's code for a task with a head. With stock libraries alone, it gives what `silotune predict` does."""

import json

import jinja2

from silotune.data.tokens import Encoder
from silotune.data.windows import overlap, sharpness
from silotune.schema.job import Job
from silotune.tasks import head_task
from silotune.training.architecture import Architecture

CALIBRATING = """\
# The head cannot hold this model's calibration, so it is applied here.
import json, pathlib
calibration = json.loads(pathlib.Path("adapter", "calibration.json").read_text())
logits = logits * logits.new_tensor(calibration["scale"]) + logits.new_tensor(calibration["shift"])
"""
_TEMPLATE = """\
from peft import AutoPeftModelFor{{ task.model_class }}
from transformers import AutoTokenizer{{ ", pipeline" if per_token }}

tokenizer = AutoTokenizer.from_pretrained("adapter")
{% if per_token %}
tags = dict(enumerate({{ tags }}))
model = AutoPeftModelFor{{ task.model_class }}.from_pretrained("adapter", id2label=tags, dtype="float32")
find = pipeline("{{ task.pipeline }}", model, tokenizer=tokenizer, aggregation_strategy="first", stride={{ overlap }})
print(find("your text"))
{%- else %}
model = AutoPeftModelFor{{ task.model_class }}.from_pretrained(
    "adapter", num_labels={{ task.outputs | length }}, pad_token_id={{ pad }}, dtype="float32"
)
{% if whole %}
windows = {"truncation": True, "return_overflowing_tokens": True, "stride": {{ overlap }}, "padding": True}
inputs = tokenizer({{ texts }}, **windows, return_tensors="pt")
del inputs["overflow_to_sample_mapping"]
sharp = {{ sharpness }} * model(**inputs).logits
{% if task.traits.exclusive and task.outputs | length == 2 %}
sharp = sharp - sharp[:, :1]
{% elif task.traits.exclusive %}
sharp = sharp - sharp.mean(1, keepdim=True)
{% endif %}
logits = (sharp.logsumexp(0, keepdim=True) - sharp.new_tensor(len(sharp)).log()) / {{ sharpness }}
{% else %}
inputs = tokenizer({{ texts }}, truncation=True, return_tensors="pt")
logits = model(**inputs).logits
{% endif %}
{{ calibrating }}print({{ result }})
{%- endif %}
"""


def head_code(job: Job, encoder: Encoder, calibrating: str) -> str:
    task, texts, (low, high) = head_task(job), '"your text"', job.range or (0, 1)
    if job.first_columns.text_pair:
        texts = json.dumps("first text\nsecond text") if encoder.joins_pairs else '"first text", "second text"'
    return jinja2.Template(_TEMPLATE, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        task=task,
        per_token=task.traits.per_token,
        # A label must not be able to close the card's block of code.
        tags=json.dumps(task.outputs).replace("`", "\\u0060"),
        texts=texts,
        pad=Architecture.of(job).config.pad_token_id,
        whole=not job.cuts_texts,
        overlap=overlap(encoder.max_length),
        sharpness=sharpness(job.range),
        calibrating=calibrating,
        result=task.card_result.format(low=low, high=high),
    )
