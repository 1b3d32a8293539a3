"""What a job says of itself. All of it is the operator's text, and none of it takes any accounting."""

from silotune.privacy.approvals import Application
from silotune.schema.base import one_line
from silotune.schema.review import JobRequest

_LONGEST = 1000


def outline(application: Application) -> JobRequest:
    spec = application.spec
    plan = {
        "Model": f"{spec.model}, for {spec.task}"
        + (f" with the labels {str(spec.labels)[1:-1]}" if spec.labels else ""),
        "Sites": ", ".join(spec.budgets),
        "Mechanism": spec.privacy.mechanism,
    }
    if spec.range:
        plan["Model"] += f" from {spec.range[0]:g} to {spec.range[1]:g}"
    if spec.label_words:
        plan["Prompt"] = f"{spec.label_words.prompt!r}, with the words {list(spec.label_words.words.values())}"
    if spec.earlier_adapter:
        plan["Starts from"] = "An earlier adapter, the operator says. What that one spent or leaked comes on top."
    return JobRequest(
        digest=application.digest,
        state=application.state,
        asked=application.asked,
        plan={heading: _cut(text) for heading, text in plan.items()},
        spec=spec,
        runs=application.runs,
        decisions=application.decisions,
    )


def _cut(text: str) -> str:
    more = len(text) - _LONGEST
    return one_line(text[:_LONGEST]) + (f"... ({more:,} more characters are in the job's settings)" if more > 0 else "")
