"""Tables in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from silotune.io.logs import printable


def print_table(header: list[str], rows: list[list[str]], left: int = 1) -> None:
    """The first `left` columns hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for at, title in enumerate(header):
        table.add_column(title, justify="left" if at < left or title == "Guarantee" else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # Names are the user's text, not markup. A log has no width to fit.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
