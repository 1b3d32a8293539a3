"""report.html: one file that needs no network, and is built from scores and settings alone."""

from silotune.eval.report.sections import comparison_report, run_report

__all__ = ["comparison_report", "run_report"]
