"""The model card's code for a task with a head. With stock libraries alone, it gives what `silotune predict` does."""

import json

import jinja2

from silotune.data.tokens import Encoder
from silotune.data.windows import overlap, sharpness
from silotune.schema.job import Job
from silotune.server_app.entity_code import entity_code
from silotune.tasks import head_task
from silotune.training.architecture import Architecture
from silotune.training.portable import head_arguments

CALIBRATING = """\
# The head cannot hold this model's calibration, so it is applied here.
import json, pathlib
calibration = json.loads(pathlib.Path("adapter", "calibration.json").read_text())
logits = logits * logits.new_tensor(calibration["scale"]) + logits.new_tensor(calibration["shift"])
"""
_TEMPLATE = """\
from peft import AutoPeftModelFor{{ task.model_class }}
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("adapter")
model = AutoPeftModelFor{{ task.model_class }}.from_pretrained(
    "adapter", {{ loading }}
)
{% if keep in ("start", "end") %}
inputs = tokenizer({{ texts }}, truncation=True, padding=True, return_tensors="pt")
{% elif keep == "all" and not apart %}
windows = {"truncation": True, "return_overflowing_tokens": True, "stride": {{ overlap }}, "padding": True}
inputs = tokenizer({{ texts }}, **windows, return_tensors="pt")
del inputs["overflow_to_sample_mapping"]
{% else %}
whole = tokenizer({{ texts }}, verbose=False)
markers, first, second = ([at for at, of in enumerate(whole.sequence_ids()) if of == part] for part in (None, 0, 1))
room = {{ length }} - len(markers)
{% if keep == "both" %}


def cut(text, size):
    # Training kept both ends of a long text.
    return text if len(text) <= size else text[: (size + 1) // 2] + text[len(text) - size // 2 :]


first = cut(first, max(room // 2, room - len(second)))
rows = [markers + first + cut(second, room - len(first))]
{% else %}
# The longer text is divided into windows. Each has the shorter, up to half of the room.
shorter, longer = sorted((first, second), key=len)
shorter = shorter[: room // 2]
size = room - len(shorter)
shared = min({{ overlap }}, size - 1)
rows = [markers + shorter + longer[at : at + size] for at in range(0, max(1, len(longer) - shared), size - shared)]
{% endif %}
rows = [{name: [values[at] for at in sorted(row)] for name, values in whole.items()} for row in rows]
inputs = tokenizer.pad(rows, return_tensors="pt")
{% endif %}
{% if keep == "all" %}
sharp = {{ sharpness }} * model(**inputs).logits
{% if task.traits.exclusive and task.outputs | length == 2 %}
sharp = sharp - sharp[:, :1]
{% elif task.traits.exclusive %}
sharp = sharp - sharp.mean(1, keepdim=True)
{% endif %}
logits = (sharp.logsumexp(0, keepdim=True) - sharp.new_tensor(len(sharp)).log()) / {{ sharpness }}
{% else %}
logits = model(**inputs).logits
{% endif %}
{{ calibrating }}print({{ result }})\
"""


def head_code(job: Job, encoder: Encoder, calibrating: str) -> str:
    task, texts, (low, high) = head_task(job), '"your text"', job.range or (0, 1)
    loading = head_arguments(Architecture.of(job))
    if task.traits.per_token:
        return entity_code(job.labels, encoder, loading)
    apart = bool(job.first_columns.text_pair) and not encoder.joins_pairs
    if job.first_columns.text_pair:
        texts = '"first text", "second text"' if apart else json.dumps("first text\nsecond text")
    return jinja2.Template(_TEMPLATE, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        task=task,
        loading=loading,
        texts=texts,
        apart=apart,
        keep=encoder.keep,
        length=encoder.max_length,
        overlap=overlap(encoder.max_length),
        sharpness=sharpness(job.range),
        calibrating=calibrating,
        result=task.card_result.format(low=low, high=high),
    )
