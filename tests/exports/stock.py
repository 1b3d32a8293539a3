"""What a model card's code answers. It imports nothing of Silotune, and also runs as a script under other releases."""

import ast
import json
import re
import sys
from pathlib import Path

import torch

NEW_TOKENS = 6
SCORED = [40, 50, 60]
"""In generation, the tokens whose log-probabilities after the prompt are compared."""


class Card:
    def __init__(self, folder):
        code = re.search(r"```python\n(.*?)```", (Path(folder) / "README.md").read_text(), re.DOTALL)[1]
        code = re.sub(r'"(adapter|model)"', lambda _: repr(str(folder)), code)
        parts = [ast.get_source_segment(code, each) for each in ast.parse(code).body]
        loaded = 1 + max(at for at, part in enumerate(parts) if "from_pretrained" in part)
        self.names, self.code = {}, "\n".join(parts[loaded:])
        exec("\n".join(parts[:loaded]), self.names)
        self.model, self.tokenizer = self.names["model"], self.names["tokenizer"]

    def printed(self, items, listed=False):
        """With the items in place of the card's own texts: as a list, or the first alone."""
        pairs = [item if isinstance(item, tuple | list) else (item, "") for item in items]
        firsts, seconds = map(list, zip(*pairs, strict=True))
        values = {'"first text\\nsecond text"': ["\n".join(pair) for pair in pairs], '"second text"': seconds}
        values |= dict.fromkeys(('"your text"', '"first text"'), firsts)
        values = {place: value if listed else value[0] for place, value in values.items()} | {'["your prompt"]': firsts}
        code = re.sub("|".join(map(re.escape, values)), lambda found: repr(values[found[0]]), self.code)
        self.names["print"] = (results := []).append
        exec(code, self.names)
        return results

    def generated(self, items):
        inner, logits = getattr(self.model, "get_base_model", lambda: self.model)(), []
        with inner.register_forward_hook(lambda _, __, output: logits.append(output.logits[:, -1])):
            texts = self.printed(items)
        inputs, chances = self.names["inputs"], logits[0].log_softmax(-1)[:, SCORED].tolist()
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(*inputs.values(), strict=True)]
        return [list(each) for each in zip(prompts, texts, chances, strict=True)]

    def one_by_one(self, items):
        """For code that takes one text. It runs again with the logits that its rows get in one padded batch."""
        calls = []

        def recording(**inputs):
            calls.append(inputs)
            return self.model(**inputs)

        self.names["model"] = recording
        alone = [self.printed([item])[0] for item in items]
        rows = [
            {
                name: value[at][call.get("attention_mask", call["input_ids"] >= 0)[at].bool()].tolist()
                for name, value in call.items()
            }
            for call in calls
            for at in range(len(call["input_ids"]))
        ]
        logits = iter(self.model(**self.tokenizer.pad(rows, return_tensors="pt")).logits)

        def replaying(input_ids, **_):
            found = torch.stack([next(logits) for _ in input_ids])
            return type("Output", (), {"logits": found[:, : input_ids.shape[1]] if found.ndim == 3 else found})

        self.names["model"] = replaying
        return alone, [self.printed([item])[0] for item in items]


@torch.no_grad()
def answers(folder, items):
    """Each item's answer alone, and in one padded batch."""
    card = Card(folder)
    if "generate(" in card.code:
        return [card.generated([item])[0] for item in items], card.generated(items)
    if "truncation=True, padding=True" in card.code:
        found = [card.printed([item])[0] for item in items], card.printed(items, listed=True)[0][:, None]
    else:
        found = card.one_by_one(items)
    return [[each if isinstance(each, list) else each[0].tolist() for each in way] for way in found]


if __name__ == "__main__":
    import transformers

    cases = json.loads(Path(sys.argv[1]).read_text())
    results = {"version": transformers.__version__, "answers": {}}
    for name, (folder, items) in cases.items():
        try:
            results["answers"][name] = answers(folder, items)
        except Exception as error:
            results["answers"][name] = repr(error)
    Path(sys.argv[2]).write_text(json.dumps(results))
