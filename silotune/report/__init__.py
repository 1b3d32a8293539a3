"""report.html: one file that needs no network, and is built from scores and settings alone."""

from silotune.report.audits import audit_report
from silotune.report.sections import comparison_report, run_report

__all__ = ["audit_report", "comparison_report", "run_report"]
