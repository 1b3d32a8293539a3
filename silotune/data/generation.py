"""Examples for generation: which tokens carry loss, and what gives way when a conversation is too long."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from silotune.data.chat_format import ChatFormat, Frame, Hole, Token, clean
from silotune.data.record import Example, Record, Turn
from silotune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Keep = Literal["start", "end", "both", "all"]
Turns = tuple[Turn, ...]

_UNANSWERED = Turn("assistant", "")


def cut(items: list[int], size: int, keep: Keep) -> list[int]:
    """At most `size` of the items: the first, the last, or half from each end."""
    if len(items) <= size:
        return items
    head = _from_the_start(size, keep)
    return items[:head] + items[len(items) - (size - head) :]


def _from_the_start(size: int, keep: Keep) -> int:
    return {"start": size, "end": 0, "both": (size + 1) // 2}[keep]


@dataclass(frozen=True, slots=True)
class _Prefix:
    """All that comes before a conversation's last answer."""

    ids: list[int]
    targets: list[int]
    contents: list[list[int]]
    """For each turn that may be cut, the positions of its content: oldest first, but system turns last."""


class Chat:
    """The last answer is tokenised apart from its prefix, so training and inference see the same prefix."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int, keep: Keep) -> None:
        self._format = ChatFormat(tokenizer)
        self._max_length, self._keep = max_length, keep
        self._eos: int = tokenizer.eos_token_id
        # No turn is cut below this many tokens: an answer to nothing would teach the model to ignore its prompt.
        self._floor = max(1, min(16, max_length // 8))
        probe = (Turn("user", "a"), Turn("assistant", "a"))
        if not self._holes(probe):
            raise InputError(
                "This model's chat template fails on a plain question and answer. Choose another model, or correct "
                "chat_template.jinja in a local copy of it."
            )
        answer = self._answers([probe])[0]
        self.stop_ids = tuple(dict.fromkeys((self._eos, answer[-1])))
        self.least_length = len(self._prefixes([probe])[0].ids) + len(answer)

    def examples(self, records: Sequence[Record]) -> list[Example | None]:
        found = {at: self._plain(records[at], ids) for at, ids in self._texts(records).items()}
        answered = {at: _to_last_answer(record.turns) for at, record in enumerate(records)}
        chats = {at: turns for at, turns in answered.items() if turns and self._holes(turns)}
        batch = list(chats.values())
        for at, prefix, answer in zip(chats, self._prefixes(batch), self._answers(batch), strict=True):
            prompt, earlier = self._fit(chats[at], prefix, self._max_length - len(answer))
            ids = (prompt + answer)[: self._max_length]
            targets = tuple(place for place in (*earlier, *range(len(prompt), len(ids))) if 0 < place < len(ids))
            found[at] = Example(records[at], tuple(ids), targets=targets) if targets else None
        return [found.get(at) for at in range(len(records))]

    def prompts(self, records: Sequence[Record], reserve: int) -> list[Example]:
        room, start = self._max_length - reserve, self._format.start_ids
        size = max(room - len(start), self._floor)
        found = {at: start + cut(ids, size, self._keep) for at, ids in self._texts(records).items()}
        chats = {at: self._to_answer(record.turns) for at, record in enumerate(records) if record.turns}
        for at, prefix in zip(chats, self._prefixes(list(chats.values())), strict=True):
            # Only a long run of turns with no answer between them can still be too long here.
            found[at] = self._fit(chats[at], prefix, room)[0][-self._max_length :]
        return [Example(record, tuple(found[at])) for at, record in enumerate(records)]

    def frame(self, plain: bool) -> Frame:
        return self._format.frame(plain)

    def kept_ends(self, plain: bool, reserve: int) -> tuple[int, int]:
        """How many tokens `prompts` keeps at the start and at the end of one long question, or of a plain text."""
        before, after = len(self._format.start_ids), 0
        if not plain:
            prefix = self._prefixes([(Turn("user", "a a a"), _UNANSWERED)])[0]
            before, after = prefix.contents[0][0], len(prefix.ids) - 1 - prefix.contents[0][-1]
        size = max(self._max_length - reserve - before - after, self._floor)
        head = _from_the_start(size, self._keep)
        return before + head, size - head + after

    def _texts(self, records: Sequence[Record]) -> dict[int, list[int]]:
        texts = {at: clean(record.text) for at, record in enumerate(records) if not record.turns}
        return dict(zip(texts, map(_ids, self._format.tokenise(list(texts.values()))), strict=True))

    def _plain(self, record: Record, text: list[int]) -> Example | None:
        if not record.text.strip():
            return None
        # The end token is cut with the rest, so a text that lost its end does not teach the model to stop there.
        start = self._format.start_ids
        ids = start + cut([*text, self._eos], self._max_length - len(start), self._keep)
        return Example(record, tuple(ids), targets=tuple(range(1, len(ids)))) if len(ids) > 1 else None

    def _holes(self, turns: Turns) -> tuple[Hole, ...]:
        return self._format.holes(tuple(turn.role for turn in turns))

    def _to_answer(self, turns: Turns) -> Turns:
        asked = turns[:-1] if turns[-1].role == "assistant" else turns
        if self._holes((*asked, _UNANSWERED)):
            return (*asked, _UNANSWERED)
        # Every record must get a prompt, and every template takes a single question.
        return (Turn("user", "\n\n".join(turn.content for turn in asked)), _UNANSWERED)

    def _answers(self, chats: Sequence[Turns]) -> list[list[int]]:
        lasts = [self._holes(turns)[-1] for turns in chats]
        texts = [
            hole.fill(turns[-1].content) + (hole.end or self._format.eos)
            for hole, turns in zip(lasts, chats, strict=True)
        ]
        # On its own, an answer would be tokenised as the start of a text, where SentencePiece adds a space.
        in_context = self._format.tokenise([hole.before + text for hole, text in zip(lasts, texts, strict=True)])
        answers = []
        for hole, text, tokens in zip(lasts, texts, in_context, strict=True):
            own = [token for token in tokens if token[2] > len(hole.before)]
            fused = own and own[0][1] < len(hole.before)
            answers.append(_ids(self._format.tokenise([text])[0] if fused else own))
        return answers

    def _prefixes(self, chats: Sequence[Turns]) -> list[_Prefix]:
        laid_out = [self._lay_out(turns) for turns in chats]
        prefixes = []
        for (_, spans), tokens in zip(laid_out, self._format.tokenise([text for text, _ in laid_out]), strict=True):
            starts, ends = [token[1] for token in tokens], [token[2] for token in tokens]
            targets: list[int] = []
            contents: list[list[int]] = []
            for role, start, end in sorted(spans, key=lambda span: span[0] == "system"):
                inside = list(range(bisect_left(starts, start), bisect_left(ends, end + 1)))
                if role == "assistant":
                    targets += inside
                else:
                    contents.append(inside)
            prefixes.append(_Prefix(_ids(tokens), targets, contents))
        return prefixes

    def _lay_out(self, turns: Turns) -> tuple[str, list[tuple[str, int, int]]]:
        """The text before the last answer, and the role, start and end of each turn in it."""
        *holes, last = self._holes(turns)
        text, spans = "", []
        for hole in holes:
            start = len(text) + len(hole.before)
            text += hole.before + hole.fill(turns[hole.turn].content) + hole.end
            spans.append((turns[hole.turn].role, start, len(text)))
        return text + last.before, spans

    def _fit(self, turns: Turns, prefix: _Prefix, room: int) -> tuple[list[int], list[int]]:
        """The ids and targets of a prefix cut to `room` tokens, or as near to that as the template allows."""
        if not self._fits(prefix, room):
            prefix = self._without_oldest(turns, room) or prefix
        excess, dropped = len(prefix.ids) - room, set[int]()
        for content in prefix.contents:
            if excess > len(dropped):
                size = max(len(content) - (excess - len(dropped)), self._floor)
                dropped |= set(content).difference(cut(content, size, self._keep))
        if not dropped:
            return prefix.ids, prefix.targets
        kept = [at for at in range(len(prefix.ids)) if at not in dropped]
        return [prefix.ids[at] for at in kept], [bisect_left(kept, at) for at in prefix.targets]

    def _fits(self, prefix: _Prefix, room: int) -> bool:
        """Whether cutting the oldest question is enough."""
        spare = max(len(prefix.contents[0]) - self._floor, 0) if prefix.contents else 0
        return len(prefix.ids) - spare <= room

    def _without_oldest(self, turns: Turns, room: int) -> _Prefix | None:
        """The prefix with as few exchanges left out as will do. System turns stay."""
        starts = [at for at in range(1, len(turns)) if (turns[at - 1].role, turns[at].role) == ("assistant", "user")]

        def since(start: int) -> _Prefix | None:
            rest = (*(turn for turn in turns[:start] if turn.role == "system"), *turns[start:])
            return self._prefixes([rest])[0] if self._holes(rest) else None

        def enough(start: int) -> bool:
            return (prefix := since(start)) is not None and self._fits(prefix, room)

        return since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=enough)]) if starts else None


def _to_last_answer(turns: Turns) -> Turns:
    answers = [at for at, turn in enumerate(turns) if turn.role == "assistant" and turn.content.strip()]
    return turns[: answers[-1] + 1] if answers else ()


def _ids(tokens: list[Token]) -> list[int]:
    return [token[0] for token in tokens]
