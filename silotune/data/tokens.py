"""Records to token ids."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from silotune.data.generation import Chat, Keep, cut
from silotune.data.prompt import Prompt
from silotune.data.record import UNTAGGED, Example, Record
from silotune.data.tagging import tagged
from silotune.data.windows import windows
from silotune.errors import InputError
from silotune.schema.tasks import TaskName, Traits, traits_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The tokenizer keeps strings and offsets for every token of a batch, which would be gigabytes for a whole file.
_BATCH, _BATCH_CHARACTERS = 512, 2**20


@dataclass(frozen=True)
class Encoder:
    """Each example depends on its own record alone, and no record's content raises an error.

    A tokenizer and `max_length` that cannot work together are refused on construction, before any data is seen.
    """

    tokenizer: "PreTrainedTokenizerBase"
    task: TaskName
    max_length: int
    keep: Keep = "start"
    """Which part of a long text is kept. "both" keeps the two ends and cuts the middle, and "all" every window."""
    prompt: Prompt | None = None
    """Under label words, what every text is put into."""

    def __post_init__(self) -> None:
        if self._traits.per_token and not self.tokenizer.is_fast:
            raise InputError("This model's tokenizer cannot say where its tokens lie in a text. Use another model.")
        if self._traits.generates:
            least = self.chat.least_length
        elif self.prompt:
            least = len(self.prompt.fixed) + len(self.prompt.blanks)
            if self.max_length < least:
                raise InputError(
                    f"`label_words.prompt` takes {len(self.prompt.fixed)} tokens, which leaves no room for text within "
                    f"{self.max_length}. Shorten it, or raise `training.max_length` if the model takes more."
                )
        else:
            least = self.tokenizer.num_special_tokens_to_add(pair=True) + 2
        if self.max_length < least:
            raise InputError(
                f"max_length is {self.max_length}, which leaves no room for text beside this model's own markers. "
                f"Raise it to at least {least}."
            )

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer."""
        if self._traits.generates:
            return self.chat.stop_ids
        return () if self.tokenizer.eos_token_id is None else (self.tokenizer.eos_token_id,)

    @cached_property
    def joins_pairs(self) -> bool:
        """Whether a pair is given as one text, `text + "\\n" + pair`, because the tokenizer has no separator."""
        count = self.tokenizer.num_special_tokens_to_add
        return count(pair=True) == count(pair=False)

    def encode(self, records: Sequence[Record]) -> list[Example | None]:
        """Training examples, with None for a record that has no tokens, or in generation nothing to learn."""
        examples: list[Example | None] = []
        for batch in _batches(records):
            if self._traits.generates:
                examples += self.chat.examples(batch)
            else:
                examples += [example if example.ids else None for example in self._to_classify(batch)]
        return examples

    def prompts(self, records: Sequence[Record], reserve: int = 0) -> list[Example]:
        """Inputs for inference. In generation, `reserve` tokens are left for the answer, if a short prompt allows."""
        examples: list[Example] = []
        for batch in _batches(records):
            examples += self.chat.prompts(batch, reserve) if self._traits.generates else self._to_classify(batch)
        known = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.unk_token_id)
        filler = next((token for token in known if token is not None), 0)
        tags = (UNTAGGED,) if self._traits.per_token else ()
        return [example if example.ids else replace(example, ids=(filler,), tags=tags) for example in examples]

    @property
    def _traits(self) -> Traits:
        return traits_of(self.task)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.max_length, self.keep)

    @cached_property
    def _own(self) -> "PreTrainedTokenizerBase":
        """A copy, since a call leaves its truncation settings in the tokenizer, and saving would keep them."""
        own = copy.deepcopy(self.tokenizer)
        own.truncation_side = "left" if self.keep == "end" else "right"
        return own

    def _to_classify(self, records: Sequence[Record]) -> list[Example]:
        if self.prompt:
            rows = self.prompt.fill([(each.text, each.pair or "") for each in records], self.max_length, self.keep)
            return [Example(record, ids) for record, ids in zip(records, rows, strict=True)]
        inputs = [self._texts(record) for record in records]
        if self._traits.per_token:
            asked = {"return_special_tokens_mask": True, "return_offsets_mapping": True, "verbose": False}
            batch = self._own([texts[0] for texts in inputs], **asked)
            tokens = zip(
                records, batch["input_ids"], batch["special_tokens_mask"], batch["offset_mapping"], strict=True
            )
            return [tagged(record, ids, special, offsets, self.max_length) for record, ids, special, offsets in tokens]
        limit = {} if self.keep in ("both", "all") else {"truncation": True, "max_length": self.max_length}
        examples: dict[int, Example] = {}
        # One call takes only single texts or only pairs.
        for width in sorted({len(texts) for texts in inputs}):
            places = [place for place, texts in enumerate(inputs) if len(texts) == width]
            columns = [[inputs[place][side] for place in places] for side in range(width)]
            batch = self._own(*columns, return_special_tokens_mask=True, verbose=False, **limit)
            for line, place in enumerate(places):
                ids = batch["input_ids"][line]
                types = batch["token_type_ids"][line] if "token_type_ids" in batch else []
                kept: Sequence[Sequence[int]] = [range(len(ids))]
                if len(ids) > self.max_length:
                    parts = self._parts(inputs[place], batch["special_tokens_mask"][line])
                    kept = self._windows(*parts) if self.keep == "all" else [self._both_ends(*parts)]
                first, *more = (Example(records[place], _at(ids, each), _types(types, each)) for each in kept)
                examples[place] = replace(first, more=tuple(more)) if more else first
        return [examples[place] for place in range(len(records))]

    def _texts(self, record: Record) -> tuple[str, ...]:
        # A stock call on one record takes an empty second text for none.
        texts = [record.text, record.pair] if record.pair else [record.text]
        # JSON can hold half a surrogate pair, on which the tokenizer raises.
        texts = [text.encode(errors="replace").decode() for text in texts]
        return ("\n".join(texts),) if self.joins_pairs else tuple(texts)

    def _parts(self, texts: tuple[str, ...], special: list[int]) -> tuple[list[int], list[int], list[int]]:
        """The positions of the markers, and of each text."""
        markers = [at for at, flag in enumerate(special) if flag]
        content = [at for at, flag in enumerate(special) if not flag]
        size = len(content)
        if len(texts) == 2:
            size = len(self._own(texts[0], add_special_tokens=False, verbose=False)["input_ids"])
        return markers, content[:size], content[size:]

    def _both_ends(self, markers: list[int], first: list[int], second: list[int]) -> list[int]:
        """The positions to keep: every marker, and the two ends of each text, the longer text giving way first."""
        room = self.max_length - len(markers)
        first = cut(first, max(room // 2, room - len(second)), "both")
        return sorted(markers + first + cut(second, room - len(first), "both"))

    def _windows(self, markers: list[int], first: list[int], second: list[int]) -> list[list[int]]:
        """Of a pair, the longer text is divided. Each window has the shorter, up to half of the room."""
        shorter, longer = sorted((first, second), key=len)
        kept = sorted(markers + shorter[: (self.max_length - len(markers)) // 2] + longer)
        content = range(kept.index(longer[0]), kept.index(longer[0]) + len(longer))
        return [[kept[at] for at in positions] for positions, _ in windows(len(kept), content, self.max_length)]


def _at(values: Sequence[int], positions: Sequence[int]) -> tuple[int, ...]:
    return tuple(values) if len(positions) == len(values) else tuple(values[at] for at in positions)


def _types(types: Sequence[int], positions: Sequence[int]) -> tuple[int, ...]:
    return kept if types and any(kept := _at(types, positions)) else ()


def _batches(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    start = size = 0
    for at, record in enumerate(records, 1):
        size += len(record.text)
        if at - start == _BATCH or size > _BATCH_CHARACTERS or at == len(records):
            yield records[start:at]
            start, size = at, 0
