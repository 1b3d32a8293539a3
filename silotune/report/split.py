"""A split run as tables and as a report."""

from statistics import fmean

from rich.filesize import decimal

from silotune.report.charts import Chart, _axes
from silotune.report.page import Section, page
from silotune.report.tables import Table, number, score_table
from silotune.schema.split import Defence
from silotune.schema.split_run import Attacks, SplitSummary

ATTACK_TITLES = {
    "span": "Span attack",
    "key": "Key attack",
    "key_once": "Key attack, one guess",
    "sip": "SIP",
    "sip_mixed": "SIP, retrained on mixtures",
    "sip_plain": "SIP with a plain GRU, one guess",
    "tag": "TAG",
    "lamp": "LAMP",
    "bisr": "BiSR",
    "span_any_b": "Check: span attack under a random B",
    "key_any_b": "Check: key attack under a random B",
    "given_key": "Check: if the key were given away",
    "unrelated": "Check: an unrelated text",
    "other_rows": "Check: other private rows, one guess",
}
_CLEARLY_ABOVE = 0.1
_NOT_ATTACKED = "This run has not been attacked. Train with --record, and then run `silotune split attack`."


def verdict(attacks: Attacks) -> str:
    (name, best), floor = attacks.strongest, attacks.rouge_l["unrelated"] or 0.0
    figures = (
        f"The strongest attack ({ATTACK_TITLES[name]}) scores ROUGE-L {best:.2f}, where an unrelated text scores "
        f"{floor:.2f}."
    )
    if best >= 0.5:
        return f"The server can recover the text. {figures}"
    if best >= floor + _CLEARLY_ABOVE:
        return f"The server can recover part of the text. {figures}"
    return f"These attacks recovered little, but that does not show that a stronger one would fail. {figures}"


def attack_table(attacks: Attacks) -> Table:
    rows = [
        [
            title,
            number(attacks.rouge_l[name]),
            number(attacks.errors.get(name)),
            number(attacks.tokens.get(name), ".0%"),
            number(attacks.unmixed.get(name), ".0%"),
        ]
        for name, title in ATTACK_TITLES.items()
        if name in attacks.rouge_l
    ]
    note = (
        f"The attacks ran on {attacks.examples} rows, except that TAG, LAMP, BiSR and the checks under a random B ran "
        f"on {attacks.searched}. An attack that ends with several texts is scored on the best, unless it is marked "
        "as one guess. A dash means that this traffic gives the attack nothing to work on."
    )
    if labels := attacks.labels:
        note += f" The gradients reveal {labels.accuracy:.0%} of the labels, and guessing gets {labels.majority:.0%}."
    return Table("Attacks", ["Attack", "ROUGE-L", "Standard error", "Tokens in place", "Rows unmixed"], rows, note)


def held_out_table(summary: SplitSummary) -> Table:
    scores = {"held out": summary.metrics} if summary.metrics else {}
    table = score_table("Scores through the server, under the defence", scores, {})
    if summary.matthews is None:
        return table
    rows = [[*row, "" if at else number(summary.matthews)] for at, row in enumerate(table.rows)]
    return Table(table.title, ["Rows", *table.header[1:], "Matthews"], rows, table.note)


def defence_lines(defence: Defence) -> list[str]:
    parts = {
        f"A secret token goes before {defence.insertion:.0%} of the real ones.": defence.insertion,
        f"Each row is mixed with {defence.sources - 1} other texts, by {defence.mixing} mixing.": defence.mixing
        != "off",
        f"Hidden states get noise of {defence.activation_noise:g} times their size.": defence.activation_noise,
        "A calibrator corrects the trunk's output.": defence.calibration,
        "Gradients get noise.": defence.gradient_noise and defence.trains_trunk,
        "Gradients travel among decoys.": defence.decoys and defence.trains_trunk,
        "No gradient is sent.": not defence.trains_trunk,
    }
    return [line for line, used in parts.items() if used] or ["Hidden states and gradients are sent unprotected."]


def split_report(summary: SplitSummary, attacks: Attacks | None) -> str:
    progress, cut = summary.progress, summary.cut
    found = verdict(attacks) if attacks else _NOT_ATTACKED
    exposure = Section(
        "What the server can learn",
        [
            ("This run", found),
            (f"Defence: {summary.defence.mode}", defence_lines(summary.defence)),
            ("The client keeps", f"The embeddings, {cut.front} first and {cut.back} last layers, the head and labels."),
        ],
        tables=[attack_table(attacks)] if attacks else [],
        warning=summary.guarantee,
    )
    calibrations = [[str(each.step), number(each.before), number(each.after)] for each in progress.calibrations]
    note = "The error is the distance from the trunk's true output on public text, relative to that output's spread."
    training = Section(
        "Training",
        [
            ("Work", f"{summary.rows:,} rows, {progress.step:,} steps, {progress.seconds:,.0f} seconds."),
            ("Traffic", f"{decimal(progress.traffic.bytes_up)} sent, {decimal(progress.traffic.bytes_down)} received."),
        ],
        [_loss_chart(progress.losses)] if progress.losses else [],
        [held_out_table(summary), Table("Calibration", ["Step", "Error before", "Error after"], calibrations, note)],
    )
    return page("Silotune split run", f"{summary.model}, {summary.task}: {summary.status}", [exposure, training])


def _loss_chart(losses: list[float]) -> Chart:
    chart, size = Chart("Training loss"), max(1, len(losses) // 30)
    starts = range(0, len(losses), size)
    with _axes(chart, 2.9) as axes:
        axes.plot(
            [start + 1 for start in starts], [fmean(losses[start : start + size]) for start in starts], marker="."
        )
        axes.set_xlabel("step")
    return chart
