"""The model card's code for entities. It finds words, windows and spans as `silotune predict` does.

The stock pipeline judges each word by itself, and so finds other spans.
"""

import jinja2

from silotune.data.tokens import Encoder
from silotune.data.windows import overlap
from silotune.server_app.generation_code import literal
from silotune.tasks.entities import SURE_BEGINNING

_TEMPLATE = r'''import re
import unicodedata
from itertools import groupby

import torch
from peft import AutoPeftModelForTokenClassification
from transformers import AutoTokenizer

labels = {{ labels }}  # the outputs are O, and then B and I of each label
tokenizer = AutoTokenizer.from_pretrained("adapter")
model = AutoPeftModelForTokenClassification.from_pretrained(
    "adapter", {{ loading }}
)


def joins(letter):
    unspaced = re.match("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]", letter)
    return unicodedata.category(letter)[0] in "LMN" and not unspaced


def read_words(text):
    """Each word's start, end, and its first token's log-probabilities. A long text is read in windows."""
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, chances, words = tokens["input_ids"], [], []
    for start in range(0, max(1, len(ids) - {{ shared }}), {{ room - shared }}):
        window = ids[start : start + {{ room }}]
        logits = model(input_ids=torch.tensor([{{ window }}])).logits[0, {{ opening | length }} :][: len(window)]
        first = start and {{ shared // 2 }}
        chances[start + first :] = logits[first:].double().log_softmax(-1).detach()
    for (start, end), chance in zip(tokens["offset_mapping"], chances):
        start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
        reach = words[-1][1] if words else -1
        if start < end and (start < reach or (start == reach and joins(text[start - 1]) and joins(text[start]))):
            words[-1][1] = max(reach, end)
        elif start < end:
            words.append([start, end, chance])
    return words


def entities(text):
    """The likeliest labels, where only a word that begins an entity may change the label. -1 is no label."""
    paths = {-1: (0.0, None)}
    for start, end, chance in read_words(text):
        best, before = max(paths.values(), key=lambda path: path[0]), paths
        paths = {-1: (best[0] + chance[0], (best[1], -1, start, end, 0.0, False))}
        for label, (begins, goes_on) in enumerate(chance[1:].view(-1, 2)):
            either = begins.logaddexp(goes_on)
            kept = max(before.get(label, before[-1]), before[-1], key=lambda path: path[0])
            score, path = max((kept[0] + either, kept[1]), (best[0] + begins, best[1]), key=lambda path: path[0])
            paths[label] = score, (path, label, start, end, either.exp().item(), (begins - either).exp() > {{ sure }})
    path, words, found = max(paths.values(), key=lambda path: path[0])[1], [], []
    while path:
        path, *word = path
        words.append(word)
    for label, run in groupby(reversed(words), key=lambda word: word[0]):
        for at, (_, start, end, chance, begins) in enumerate(run if label >= 0 else ()):
            if begins or not at:
                found.append({"entity_group": labels[label], "start": start, "score": []})
            found[-1]["end"] = end
            found[-1]["score"].append(chance)
    return [each | {"score": sum(each["score"]) / len(each["score"])} for each in found]


print(entities("your text"))'''


def entity_code(labels: list[str], encoder: Encoder, loading: str) -> str:
    sample = encoder.tokenizer("a", return_special_tokens_mask=True)
    ids, added = sample["input_ids"], sample["special_tokens_mask"]
    opening, closing = ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
    room = encoder.max_length - len(opening) - len(closing)
    return jinja2.Template(_TEMPLATE, undefined=jinja2.StrictUndefined).render(
        labels=literal(labels),
        loading=loading,
        opening=opening,
        window=" + ".join(str(part) for part in (opening, "window", closing) if part),
        room=room,
        shared=min(overlap(encoder.max_length), room - 1),
        sure=SURE_BEGINNING,
    )
