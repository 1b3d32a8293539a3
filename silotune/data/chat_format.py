"""A chat template as text with holes, and a tokenizer that takes control tokens from the template alone."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from silotune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode sets these noncharacters aside for a program's internal use. `clean` takes them out of users' text.
_ALIAS, _HOLE = "\ufdd0", "\ufdd1"
_UNSAFE = re.compile(f"[{_ALIAS}{_HOLE}\ud800-\udfff]")
_END = re.compile(rf"\s*{_ALIAS}(\d+){_ALIAS}")
# A hole is rendered between two em spaces, which are gone afterwards if the template trims its content.
_PAD = "\u2003"
_HOLES = re.compile(rf"({_PAD}?){_HOLE}(\d+){_HOLE}({_PAD}?)")

Token = tuple[int, int, int]
"""An id, and the start and end of its characters."""


def clean(text: str) -> str:
    """Users' text without what could forge a control token, or make the tokenizer raise."""
    return _UNSAFE.sub("\ufffd", text)


@dataclass(frozen=True, slots=True)
class Hole:
    """Where a turn's content goes, with the template's own text around it."""

    turn: int
    before: str
    space: str
    """Spaces between `before` and the content. Tokenizers join them to the next word."""
    end: str
    """The control token that ends an assistant's turn, if there is one."""
    trim_start: bool
    trim_end: bool

    def fill(self, content: str) -> str:
        content = content.lstrip() if self.trim_start else content
        return self.space + clean(content.rstrip() if self.trim_end else content)


@dataclass(frozen=True, slots=True)
class Frame:
    """How a stock tokenizer builds one prompt: `opening`, the tokens of `before + text + after`, and `closing`."""

    opening: list[int]
    before: str
    after: str
    closing: list[int]
    trims: tuple[bool, bool]
    """Whether the text loses the space at its start, and at its end."""
    anchored: bool
    """Whether the middle is read otherwise than at the start of a text, where SentencePiece adds a space."""
    unflagged: list[str]
    """The control tokens that the tokenizer does not know to be special."""
    forged: list[int]
    """Those that it gives even where it reads their spelling as text."""


class ChatFormat:
    """The template sees roles and never content, so that we know which characters are whose.

    The private tokenizer reads a control token's spelling as ordinary text. The template's own control tokens are
    respelt as aliases, so a conversation is still tokenised in one piece, exactly as stock code does it.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise InputError(
                "Generation needs a tokenizer that has a tokenizer.json file and an end-of-text token, and this "
                "model's does not. Choose another causal language model."
            )
        self._tokenizer = tokenizer
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        sample = self._backend.encode("a")
        self.start_ids: list[int] = sample.ids[: sample.sequence_ids.index(0)] if 0 in sample.sequence_ids else []
        # Some post-processors trim the spaces off offsets.
        self._backend.post_processor = None

        template = str(tokenizer.chat_template or "")
        controls = {
            number: token
            for number, token in self._backend.get_added_tokens_decoder().items()
            if token.special
            or number == tokenizer.eos_token_id
            or (token.content.strip() and token.content in template)
        }
        self._controls = controls
        self._aliases = {token.content: f"{_ALIAS}{number}{_ALIAS}" for number, token in controls.items()}
        self._spellings = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        self._backend.add_special_tokens([AddedToken(spelling, special=True) for spelling in self._aliases])
        self._backend.add_tokens(
            [
                AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in controls.values()
            ]
        )
        self._backend.encode_special_tokens = True
        self._real = {self._backend.token_to_id(self._aliases[t.content]): number for number, t in controls.items()}
        # A Unigram vocabulary can still produce a control token from its spelling.
        self._forged = set(controls) - {tokenizer.unk_token_id}
        self.eos = f"{_ALIAS}{tokenizer.eos_token_id}{_ALIAS}"
        self.holes = lru_cache(maxsize=256)(self._holes)

    def tokenise(self, texts: Sequence[str]) -> list[list[Token]]:
        return [
            [
                (self._real.get(number, number), start, end)
                for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
                if number not in self._forged
            ]
            for encoding in self._backend.encode_batch(list(texts), add_special_tokens=False)
        ]

    def frame(self, plain: bool) -> Frame:
        """Around a single question, or with `plain` around a text that is to be continued."""
        unflagged = [token.content for token in self._controls.values() if not token.special]
        spelt = self._backend.encode_batch(list(self._aliases), add_special_tokens=False)
        forged = sorted(self._forged.intersection(number for each in spelt for number in each.ids))
        if plain:
            return Frame(self.start_ids, "", "", [], (False, False), False, unflagged, forged)
        question, answer = (self.holes(("user", "assistant"))[at] for at in (0, -1))
        opening, alias, before = question.before.rpartition(_ALIAS)
        opening, before = opening + alias, before + question.space
        after, alias, closing = answer.before.partition(_ALIAS)
        closing, trim_start, trim_end = alias + closing, question.trim_start, question.trim_end
        # A control token may swallow the space beside it.
        if opening and self._controls[int(opening.split(_ALIAS)[-2])].rstrip:
            before = before.lstrip()
            trim_start |= not before
        if closing and self._controls[int(closing.split(_ALIAS)[1])].lstrip:
            after = after.rstrip()
            trim_end |= not after
        texts = [opening, closing, f"{before}a", f"{opening}{before}a"]
        first, last, alone, within = ([token[0] for token in tokens] for tokens in self.tokenise(texts))
        return Frame(first, before, after, last, (trim_start, trim_end), first + alone != within, unflagged, forged)

    def _holes(self, roles: tuple[str, ...]) -> tuple[Hole, ...]:
        """The layout of a conversation that ends with an answer; empty if the template refuses these roles."""
        # Templates copy the role into their own text, where it could spell a control token.
        if not all(role.isidentifier() for role in roles):
            return ()
        try:
            rendered = self._render(roles)
        except Exception:  # A template is a program, and can raise anything.
            return ()
        before, *parts = _HOLES.split(self._spellings.sub(lambda found: self._aliases[found[0]], rendered))
        holes = []
        for at in range(0, len(parts), 4):
            left, turn, right, after = parts[at : at + 4]
            found = _END.match(after) if roles[int(turn)] == "assistant" else None
            end, bare = found[0] if found else "", before.rstrip(" ")
            holes.append(Hole(int(turn), bare, before[len(bare) :], end, not left, not right))
            before = after[len(end) :]
        return tuple(holes) if holes and holes[-1].turn == len(roles) - 1 else ()

    def _render(self, roles: tuple[str, ...]) -> str:
        turns = [{"role": role, "content": f"{_PAD}{_HOLE}{at}{_HOLE}{_PAD}"} for at, role in enumerate(roles)]
        if self._tokenizer.chat_template:
            return self._tokenizer.apply_chat_template(turns, tokenize=False)
        start = "".join(f"{_ALIAS}{number}{_ALIAS}" for number in self.start_ids)
        return start + "".join(t["content"] + (self.eos if t["role"] == "assistant" else "\n\n") for t in turns)
