"""The model card's code for generation. It builds the tokens just as `Chat.prompts` does, without Silotune."""

import json

import jinja2

from silotune.data.tokens import Encoder
from silotune.schema.metrics import NEW_TOKENS

_TEMPLATE = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

tokenizer = AutoTokenizer.from_pretrained("adapter")
model = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
model.generation_config = GenerationConfig(do_sample=False, eos_token_id={{ stops }}, pad_token_id={{ pad }})
# A special token that is spelt out in a text must not act as one.
reader = AutoTokenizer.from_pretrained("adapter", split_special_tokens=True)
{% if frame.unflagged %}
reader.add_tokens({{ frame.unflagged | literal }}, special_tokens=True)
{% endif %}
{% if frame.anchored %}
reader.add_tokens("\\ufdd0")  # stands for what comes before, since a text's first word is read differently
{% endif %}


def prompt(text):
    ids = reader({{ text }}, add_special_tokens=False, verbose=False)["input_ids"]{{ "[1:]" if frame.anchored }}
{% if frame.forged %}
    ids = [token for token in ids if token not in {{ frame.forged }}]
{% endif %}
{% if frame.opening or frame.closing %}
    ids = {{ [frame.opening, "ids", frame.closing] | select | join(" + ") }}  # as in training
{% endif %}
    return ids[:{{ head }}]{{ " + ids[%d:][-%d:]" % (head, tail) if tail }}  # a long text is cut


texts = ["your prompt"]
inputs = tokenizer.pad({"input_ids": [prompt(text) for text in texts]}, return_tensors="pt")
for row in model.generate(**inputs, max_new_tokens={{ new_tokens }}):
    print(tokenizer.decode(row[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())\
"""


def generation_code(encoder: Encoder, longest_input: int, plain: bool) -> str:
    frame = encoder.chat.frame(plain)
    head, tail = encoder.chat.kept_ends(plain, reserve=max(0, NEW_TOKENS - (longest_input - encoder.max_length)))
    before = "\ufdd0" * frame.anchored + frame.before
    trim = {(True, True): ".strip()", (True, False): ".lstrip()", (False, True): ".rstrip()"}.get(frame.trims, "")
    parts = [before and literal(before), f"text{trim}", frame.after and literal(frame.after)]
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["literal"] = literal
    return environment.from_string(_TEMPLATE).render(
        frame=frame,
        text=" + ".join(filter(None, parts)),
        head=head,
        tail=tail,
        stops=list(encoder.stop_ids),
        pad=encoder.tokenizer.pad_token_id,
        new_tokens=max(1, min(NEW_TOKENS, longest_input - head - tail)),
    )


def literal(value: str | list[str]) -> str:
    """As Python code, which cannot close the card's block of code."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060").replace("\ufdd0", "\\ufdd0")
