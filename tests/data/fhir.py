"""Made-up FHIR resources."""

import base64
import json


def attachment(text, kind="text/plain; charset=utf-8", encoding="utf-8"):
    return {"contentType": kind, "data": base64.b64encode(text.encode(encoding)).decode()}


def note(number, patient, *attachments, visit=None, **fields):
    return {
        "resourceType": "DocumentReference",
        "id": f"d{number}",
        "status": "current",
        "subject": {"reference": patient},
        "content": [{"attachment": each} for each in attachments],
        "context": {"encounter": [{"reference": f"Encounter/{visit or number}"}]},
    } | fields


def condition(number, patient, code, visit, **fields):
    return {
        "resourceType": "Condition",
        "id": f"c{number}",
        "subject": {"reference": patient},
        "encounter": {"reference": f"Encounter/{visit}"},
        "code": {"coding": [{"system": "http://snomed.info/sct", "code": code}]},
    } | fields


def write(path, resources):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in resources))
    return path
