"""The model card's code under label words. It builds the tokens just as `Prompt.fill` does, without Silotune."""

import json
import re

import jinja2

from silotune.data.prompt import Blank
from silotune.data.tokens import Encoder

_TEMPLATE = """\
import torch
from peft import PeftModel
from transformers import {{ auto }}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("adapter")
base = {{ auto }}.from_pretrained({{ model }}, dtype="float32")
model = PeftModel.from_pretrained(base, "adapter")


def tokens(text):
    # A special token that is spelt out in a text must not act as one.
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    return [token for token in ids if token not in {{ prompt.controls | sort }}]


def cut(ids, size):
{% if keep == "start" %}
    return ids[:size]
{% elif keep == "end" %}
    return ids[max(0, len(ids) - size) :]
{% else %}
    return ids if len(ids) <= size else ids[: (size + 1) // 2] + ids[len(ids) - size // 2 :]
{% endif %}


{% if "text_pair" in spaces %}
text, text_pair = tokens({{ spaces.text }}"first text"), tokens({{ spaces.text_pair }}"second text")
text = cut(text, max({{ room // 2 }}, {{ room }} - len(text_pair)))
text_pair = cut(text_pair, {{ room }} - len(text))
{% else %}
text = cut(tokens({{ spaces.text }}"your text"), {{ room }})
{% endif %}
ids = {{ parts | join(" + ") }}  # the prompt
words = {{ prompt.words }}  # one for each label
logits = model(input_ids=torch.tensor([ids])).logits
logits = logits[:, {{ -1 if prompt.mask is none else "ids.index(tokenizer.mask_token_id)" }}, words]
{{ calibrating }}print(logits.softmax(-1))
"""
_LOADING = re.compile(r"^base = (\w+)\.from_pretrained\(.*\nmodel = PeftModel.*$", re.MULTILINE)


def prompt_code(model: str, encoder: Encoder, calibrating: str) -> str | None:
    """None for a job without label words."""
    prompt = encoder.prompt
    if prompt is None:
        return None
    return jinja2.Template(_TEMPLATE, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        auto="AutoModelForCausalLM" if prompt.mask is None else "AutoModelForMaskedLM",
        model=json.dumps(model, ensure_ascii=False),
        prompt=prompt,
        calibrating=calibrating,
        keep=encoder.keep,
        room=encoder.max_length - len(prompt.fixed),
        spaces={blank.name: '" " + ' if blank.space else "" for blank in prompt.blanks},
        parts=[part.name if isinstance(part, Blank) else part for part in prompt.parts if part],
    )


def without_peft(card: str) -> str:
    """A card whose code loads the folder as a whole model."""
    card = card.replace("from peft import PeftModel\n", "")
    return _LOADING.sub(r'model = \1.from_pretrained("adapter", dtype="float32")', card)
