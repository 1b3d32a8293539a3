"""The column keys that travel with an adapter."""

from silotune.data.cells import loose
from silotune.data.template import parse_template
from silotune.schema.columns import Columns


def input_columns(columns: Columns) -> Columns:
    """Only those that say how to read an input."""
    inputs = columns.model_dump(include={"text", "text_pair", "prompt", "messages"}, exclude_none=True)
    # A map on another column, the unit's above all, may hold identifiers.
    read = {loose(name) for key in inputs.keys() - {"messages"} for name in parse_template(inputs[key], key).columns}
    return Columns(**inputs, map={column: values for column, values in columns.map.items() if loose(column) in read})
