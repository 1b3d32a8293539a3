"""Changes to a chat template, so that it gives the same text on any day, in training and in a server."""

import json
import re
from datetime import datetime
from typing import Any

PINNED_DATE = datetime(2024, 7, 26)
"""What a template is told of today. Llama 3's templates state this day where they have no clock."""

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_OWN_CLOCK = "{% macro strftime_now(format) %}"
_FIELDS = (*"aAbBcdeFHIjmMpSTxXyYzZ", "-d", "-m")
_QUESTION = [{"role": "user", "content": "question"}]
_ANSWER = "\ufdd1"


def pinned(template: Any) -> Any:
    """The template, or each of several by name, with a fixed date wherever it reads the clock."""
    if isinstance(template, dict):
        return {name: pinned(each) for name, each in template.items()}
    if not template:
        return template
    template = _CLOCK.sub(lambda call: json.dumps(PINNED_DATE.strftime(call[2]), ensure_ascii=False), template)
    if not re.search(r"strftime_now\s*\(", template) or _OWN_CLOCK in template:
        return template
    # It computes its format, so it gets a clock of its own.
    fields = "".join(f" | replace('%{code}', '{PINNED_DATE.strftime(f'%{code}')}')" for code in _FIELDS)
    return f"{_OWN_CLOCK}{{{{ format{fields} }}}}{{% endmacro %}}{template}"


def as_trained(tokenizer: Any) -> Any:
    """The tokenizer's template, with a generation prompt that ends where the answers began in training.

    A reasoning model's template closes an empty block of thought before a given answer, and leaves it out or open when
    it asks for one.
    """
    own = tokenizer.get_chat_template()
    trained = tokenizer.apply_chat_template([*_QUESTION, {"role": "assistant", "content": _ANSWER}], tokenize=False)
    trained = trained.partition(_ANSWER)[0].rstrip(" ")
    # Jinja drops one line ending at the very end of a template.
    body = own.removesuffix("\n")
    unasked = "{% set opens_answer = add_generation_prompt %}{% set add_generation_prompt = false %}" + body

    def prompt(template: str) -> str:
        return tokenizer.apply_chat_template(
            _QUESTION, chat_template=template, add_generation_prompt=True, tokenize=False
        )

    if prompt(own) == trained:
        return tokenizer.chat_template
    for template, switch in ((unasked, "opens_answer"), (body, "add_generation_prompt")):
        opening = json.dumps(trained.removeprefix(before := prompt(template)), ensure_ascii=False)
        if trained.startswith(before):
            changed = f"{template}{{% if {switch} %}}{{{{ {opening} }}}}{{% endif %}}"
            several = isinstance(tokenizer.chat_template, dict)
            return tokenizer.chat_template | {"default": changed} if several else changed
    return tokenizer.chat_template
