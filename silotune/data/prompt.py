"""A label-words prompt, in tokens.

The prompt's own text is tokenised once, and each record's text apart from it. So the prompt takes the same room in
every example, and nothing in a record can change its tokens or add a second mask.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from silotune.data.generation import Keep, cut
from silotune.errors import InputError
from silotune.schema.label_words import split_prompt

# Stands for whatever comes before a piece of the prompt, since many tokenizers treat the start of a text differently.
_BEFORE = "a"


@dataclass(frozen=True)
class Blank:
    """Where one of a record's texts goes."""

    name: str
    space: str
    """Put before the text, for tokenizers in which a word's first token holds the space."""


class Prompt:
    """Whatever does not suit the tokenizer is refused on construction, before any data is seen."""

    def __init__(self, tokenizer: Any, template: str, words: Sequence[tuple[str, str]], masked: bool) -> None:
        """`words` has each label with its word, in the labels' order."""
        # A call leaves its settings in the tokenizer, and saving would keep them.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.mask: int | None = tokenizer.mask_token_id if masked else None
        if masked and self.mask is None:
            raise InputError("The model's tokenizer has no mask token. Use another model, or remove [label_words].")
        self.controls = frozenset(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        """Never taken from a record. A Unigram vocabulary can produce them even where they are read as text."""
        literals, blanks = split_prompt(template)
        at = blanks.index("mask")
        if not masked and (at < len(blanks) - 1 or literals[-1]):
            raise InputError(
                "A causal model predicts only the next word, so `label_words.prompt` must end with {mask}. Remove "
                "what follows it, or use a masked model."
            )
        self.parts = self._parts(literals, blanks)
        """Fixed tokens and blanks by turns, beginning and ending with fixed ones."""
        self.fixed = [token for part in self.parts if isinstance(part, list) for token in part]
        self.blanks = [part for part in self.parts if isinstance(part, Blank)]
        if self.mask is not None and self.fixed.count(self.mask) > 1:
            raise InputError(f"`label_words.prompt` spells out {tokenizer.mask_token}. Keep only {{mask}}.")
        self.words = self._word_tokens(words, _BEFORE * bool(at) + literals[at])
        """Each label's token."""

    def fill(self, texts: Sequence[tuple[str, str]], max_length: int, keep: Keep) -> list[tuple[int, ...]]:
        """The tokens for each text and its pair. Only the texts are cut, and the longer gives way first."""
        room, found = max_length - len(self.fixed), {}
        for blank in self.blanks:
            if blank.name == "text_pair":
                column = [pair for _, pair in texts]
            else:
                # A site may map a second text for which the prompt has no blank.
                column = [f"{text}\n{pair}" if pair and len(self.blanks) == 1 else text for text, pair in texts]
            found[blank.name] = self._as_text([blank.space + text for text in column])
        rows = []
        for first, second in zip(found["text"], found.get("text_pair", [[]] * len(texts)), strict=True):
            kept = {"text": cut(first, max(room // 2, room - len(second)), keep)}
            kept["text_pair"] = cut(second, room - len(kept["text"]), keep)
            rows.append(tuple(t for part in self.parts for t in (kept[part.name] if isinstance(part, Blank) else part)))
        return rows

    def position(self, ids: tuple[int, ...]) -> int:
        """Where the model's answer is read. It follows from the tokens alone, which is all that caches look at."""
        return len(ids) - 1 if self.mask is None else ids.index(self.mask)

    def _parts(self, literals: list[str], blanks: list[str]) -> list[list[int] | Blank]:
        opening, closing = self._markers()
        # A tokenizer that puts a space before every text would make it two.
        space = " " if self._tokens(f" {_BEFORE}") == self._following(_BEFORE, f" {_BEFORE}") else ""
        parts: list[list[int] | Blank] = []
        fixed = opening
        for index, (literal, blank) in enumerate(zip(literals, [*blanks, None], strict=True)):
            own = literal.removesuffix(" ") if blank else literal
            tokens = self._following(_BEFORE * bool(index), own)
            fixed = fixed + (self._tokens(own) if tokens is None else tokens)
            if blank == "mask":
                fixed += [] if self.mask is None else [self.mask]
            elif blank:
                parts += [fixed, Blank(blank, space if own != literal else "")]
                fixed = []
        return [*parts, fixed if self.mask is None else fixed + closing]

    def _markers(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a text, and after it."""
        sample = self._tokenizer(_BEFORE, return_special_tokens_mask=True)
        ids, added = sample["input_ids"], sample["special_tokens_mask"]
        return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]

    def _word_tokens(self, words: Sequence[tuple[str, str]], before: str) -> list[int]:
        context, labels = before.removesuffix(" "), dict[int, str]()
        for label, word in words:
            spelt = before[len(context) :] + word
            tokens = self._following(context, spelt)
            if tokens is None:
                raise InputError(
                    f"The word {word!r} for {label!r} runs into the text before it. Put a space before {{mask}}."
                )
            if len(tokens) != 1 or tokens[0] in self._tokenizer.all_special_ids:
                pieces = self._tokenizer.convert_ids_to_tokens(tokens)
                needs_space = spelt == word and len(self._following(_BEFORE, f" {word}") or ()) == 1
                raise InputError(
                    f"The word {word!r} for {label!r} is not one ordinary token at its place in the prompt: this model "
                    f"reads it as {pieces}. Choose a commoner word{', or put a space before {mask}' * needs_space}."
                )
            if labels.setdefault(tokens[0], label) != label:
                raise InputError(
                    f"The words for {labels[tokens[0]]!r} and {label!r} are the same token to this model. "
                    "Choose another word for one of them."
                )
        return list(labels)

    def _following(self, before: str, text: str) -> list[int] | None:
        """The tokens of `text` where it follows `before`, or None if a token spans the two."""
        start, whole = self._tokens(before), self._tokens(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else None

    def _tokens(self, text: str) -> list[int]:
        """For the job's own text, which may spell out the markers of a chat."""
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False)["input_ids"]

    def _as_text(self, texts: list[str]) -> list[list[int]]:
        # JSON can hold half a surrogate pair, on which the tokenizer raises.
        texts = [text.encode(errors="replace").decode() for text in texts]
        batch = self._tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [[token for token in ids if token not in self.controls] for ids in batch["input_ids"]]
