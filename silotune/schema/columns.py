"""How a table's columns become records. Shared by job files and site files."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator

from silotune.schema.base import Count, Strict, Value, Values, added
from silotune.schema.tasks import TaskName, traits_of


def _named_after_columns(value: Any) -> Any:
    is_list = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return {name: name for name in value} if is_list else value


def _on_both_sides(value: Any) -> Any:
    return _named_after_columns([value] if isinstance(value, str) else value)


class Reading(Strict):
    """How a file becomes a table."""

    header: list[str] | None = Field(None, description="Column names, for a table that has no header row.")
    sheet: Value | None = Field(None, description="The sheet to read, in a workbook that holds several tables.")
    file_format: Literal["csv", "tsv", "json", "jsonl", "parquet", "text", "conll", "brat", "fhir"] | None = Field(
        None, description="The file's format, where its name and content mislead."
    )
    delimiter: str | None = Field(
        None, min_length=1, max_length=1, description="The character between cells. It is detected if unset."
    )
    quoted: bool | None = Field(
        None,
        description="Whether quotes enclose cells, as in CSV. With `false`, each line is a row. It is detected if "
        "unset.",
    )
    encoding: str | None = Field(None, description="The text encoding. It is detected if unset.")

    @field_validator("delimiter", mode="before")
    @classmethod
    def _spelt_out_tab(cls, delimiter: Any) -> Any:
        """A shell, and TOML's single quotes, leave a backslash and a t as two characters."""
        return "\t" if delimiter in ("\\t", "tab") else delimiter

    def only_reading(self) -> "Columns":
        """The keys of this class that were set, without those of a subclass."""
        return Columns(**self.model_dump(include={*Reading.model_fields}, exclude_unset=True))


class Join(Reading):
    """A second file, such as one of outcomes. Its columns are named `joined.COLUMN`, and `joined` is yes or no."""

    file: str = Field(
        min_length=1, description="The file to join. From a FHIR folder or bundle, the Conditions are read."
    )
    on: Annotated[dict[str, str], BeforeValidator(_on_both_sides)] = Field(
        min_length=1,
        description="What to match rows on: a column of both files, a list of such columns, or `{own_column = "
        "its_column}`.",
    )
    filter: dict[str, Values] = Field({}, description="Join only its rows with these values: `{column = [values]}`.")


class Columns(Reading):
    """A template is text in which `{column}` stands for that column's value; `{{` and `}}` are literal braces."""

    text: str | None = Field(
        None, description="A template, such as `{note}`, of the text to classify or of plain text to learn."
    )
    text_pair: str | None = Field(None, description="A template of the second text of a pair.")
    label: str | None = Field(None, description="The column that holds the class, or in a regression the number.")
    labels: Annotated[dict[str, str], BeforeValidator(_named_after_columns)] | None = Field(
        None,
        description="In a multi-label job, the labels that this file has, as `{label = column}` or a list of column "
        "names.",
    )
    codes: str | None = added(
        None, "In a multi-label job, the column that lists a row's labels, as `I10;E11.9` or a JSON list."
    )
    spans: str | None = added(None, "The column that lists each entity's start, end and label.")
    prompt: str | None = Field(None, description="For generation, a template of the prompt.")
    response: str | None = Field(None, description="For generation, a template of the answer.")
    messages: str | None = Field(None, description="For generation, the column that holds a list of chat messages.")
    unit: str | None = Field(None, description="The column that names the patient. Without it, each row is a unit.")
    unit_pattern: str | None = Field(
        None,
        description="A regular expression that finds the unit inside the `unit` column. Its first group is used, or "
        "else its whole match.",
    )
    group: str | None = Field(
        None, description="A column whose values each get scores of their own, to check fairness."
    )
    map: dict[str, dict[str, Value]] = Field({}, description="Values to rename: `{column = {old = new}}`.")
    filter: dict[str, Values] = Field({}, description="Keep only rows with these values: `{column = [values]}`.")
    exclude: dict[str, Values] = Field({}, description="Leave out rows with these values: `{column = [values]}`.")
    join: Join | None = added(None)

    @field_validator("unit_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @property
    def unit_name(self) -> str:
        if self.unit is None:
            return "row"
        return f"pattern match in {self.unit}" if self.unit_pattern else self.unit

    @property
    def is_plain_text(self) -> bool:
        """Whether generation learns running text, rather than answers."""
        return self.text is not None and self.prompt is None and self.messages is None

    def maps(self, task: TaskName) -> bool:
        """Whether every column that the task reads is named here, with none left to a default."""
        if targets := traits_of(task).targets:
            return bool(self.text and any(getattr(self, key) for key in targets))
        plain = self.text and not (self.label or self.labels or self.codes or self.spans)
        return bool(self.messages or (self.prompt and self.response) or plain)

    def mapped_task(self) -> TaskName | None:
        """The first task whose columns are all named here."""
        return next((task for task in get_args(TaskName) if self.maps(task)), None)

    def with_join_at(self, place: Callable[[str], str]) -> Self:
        """With the joined file's path put through `place`."""
        moved = self.join and self.join.model_copy(update={"file": place(self.join.file)})
        return self.model_copy(update={"join": moved}) if moved else self

    def over(self, defaults: "Columns") -> "Columns":
        """The keys that were set here, and `defaults` for the rest. An empty string unsets a key."""
        own = {key: getattr(self, key) for key in Columns.model_fields if key in self.model_fields_set}
        merged = defaults.model_dump(include=set(Columns.model_fields), exclude_unset=True) | own
        return Columns(**{key: value for key, value in merged.items() if value not in ("", None)})


class Split(Strict):
    """Simulated sites made from one file."""

    train: str = Field(description="The file to split.")
    test: str | None = Field(None, description="A held-out file, which is split in the same way.")
    method: Literal["even", "dirichlet", "column"] = Field("even", description="How units are dealt to sites.")
    sites: Count = Field(3, description="The number of sites, for the methods `even` and `dirichlet`.")
    alpha: float = Field(
        0.5, gt=0, description="The Dirichlet concentration. A smaller value makes the sites' labels differ more."
    )
    even_test: bool = Field(
        False,
        description="Under `dirichlet`, deal the held-out file evenly, so that the sites' mean is the file's score.",
    )
    column: str | None = Field(None, description="Under the method `column`, each value of this column becomes a site.")
    groups: dict[str, Values] = Field(
        {}, description="Under the method `column`, put several values at one site, as `{site = [values]}`."
    )
