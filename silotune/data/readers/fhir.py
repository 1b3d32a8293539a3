"""FHIR resources, as a bulk export or in bundles. Each becomes a row by itself, and a note gets its decoded text."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from email.message import Message
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

from silotune.data.cells import UnusableRowError, as_text, cell_of, listed, text_of
from silotune.data.readers.jsonfile import parse_json
from silotune.data.readers.limits import check_nesting
from silotune.data.readers.parsed import Fault, Parsed
from silotune.errors import InputError
from silotune.io.decoding import decode, unfenced, unix_lines

FHIR = "It is FHIR, and each resource is one row."
PATIENT, ENCOUNTER, CODES = "subject.reference", "encounter.reference", "code.coding.code"
NOTES, CONDITIONS = ("DocumentReference", "DiagnosticReport"), ("Condition",)
"""What is taken from a folder or a bundle, as the main table and as the joined one."""

FIRST_RESOURCE = 2**22
"""The characters that are looked at, to tell whether a file is FHIR."""

_COMMON = (
    "AllergyIntolerance CarePlan CareTeam Claim Device Encounter ExplanationOfBenefit Immunization Location Medication "
    "MedicationRequest Observation Organization Patient Practitioner Procedure Provenance manifest log"
)
_TYPE = re.compile(r'\{\s*"resourceType"\s*:\s*"(\w+)"')
_REFERENCE = re.compile(r"(?:urn:uuid:|(?:.*/)?(Patient|Encounter)/)([\w.-]+)(?:/_history/.*)?")
_VOID = {"entered-in-error": "were entered in error", "refuted": "were refuted"}
_BLOCKS = frozenset({"br", "div", "h1", "h2", "h3", "h4", "h5", "h6", "li", "p", "pre", "td", "th", "tr"})


class _LeftOutError(Exception):
    """Its text completes "resources which ..."."""


def resource_type(text: str) -> str | None:
    """Of the first resource, if the text starts with one. FHIR's own `text` is never a string."""
    text = unfenced(text)
    start, head = re.match(r"\s*(\[\s*)?(?=\{)", text), text[:FIRST_RESOURCE]
    if not start or '"resourceType"' not in head:
        return None
    try:
        first = json.JSONDecoder().raw_decode(head, start.end())[0]
    except (ValueError, RecursionError):
        return found[1] if (found := _TYPE.match(head, start.end())) else None
    return None if isinstance(first.get("text"), str) else as_text(first.get("resourceType")) or None


def without_type(reference: str) -> str:
    return re.sub(r"^(Patient|Encounter)/", "", reference)


def export_files(folder: Path, kinds: Iterable[str]) -> list[Path]:
    """All its JSON files, but those that are named after another type, as in Observation.000.ndjson. Only names count,
    so that no resource decides whether the others are read."""
    others = {*_COMMON.split(), *NOTES, *CONDITIONS} - {*kinds}
    files = [path for path in folder.iterdir() if re.fullmatch(r"[^.].*\.(ndjson|jsonl?)(\.gz)?", path.name.lower())]
    return sorted(path for path in files if path.is_file() and others.isdisjoint(path.name.split(".")))


def parse_fhir(texts: Iterable[tuple[str, str]], kinds: tuple[str, ...], *, in_folder: bool) -> Parsed:
    """From each file's name and text."""
    parsed, left_out = Parsed(place_name="resource", notes=[FHIR]), defaultdict[str, list[str]](list)
    for source, text in texts:
        try:
            read = parse_json(
                unfenced(text), source, {"resourcetype"}, by_line=bool(re.search(r"\.(nd)json|\.jsonl", source))
            )
        except InputError:
            if not in_folder:
                raise
            parsed.malformed.append(Fault(0, "it is no valid FHIR", "Export it again, or move it away.", source))
            continue
        named = f"{source}, {read.place_name}" if in_folder else read.place_name
        parsed.malformed += [Fault(0, fault.cause, fault.fix, f"{named} {fault.place}") for fault in read.malformed]
        for resource in _resources(read.rows, kinds, in_folder):
            parsed.place_titles.append(name := f"{resource.get('resourceType')}/{resource.get('id')}")
            try:
                check_nesting(resource)
                parsed.add(len(parsed.place_titles), _row(resource))
            except _LeftOutError as reason:
                left_out[str(reason)].append(name)
            except UnusableRowError as error:
                parsed.malformed.append(Fault(len(parsed.place_titles), error.cause, error.fix))
            # The parsers of content types and of HTML raise many kinds, and no resource may fail the others.
            except Exception:
                parsed.malformed.append(
                    Fault(len(parsed.place_titles), "it cannot be read", "Export it as plain text.")
                )
    for why, names in left_out.items():
        said = f"Left out are {len(names):,} of the resources, which {why}: {listed(names, 5, 80)}."
        (parsed.notes if why in _VOID.values() else parsed.doubts).append(said)
    # The columns that a site relies on exist whatever its resources hold.
    always = ["subject", "encounter", "text" if kinds == NOTES else "code"]
    parsed.columns = list(dict.fromkeys([*(key for row in parsed.rows for key in row), *always]))
    return parsed


def _resources(rows: Iterable[dict[str, Any]], kinds: tuple[str, ...], in_folder: bool) -> Iterator[dict[str, Any]]:
    for row in rows:
        bundled = row.get("resourceType") == "Bundle"
        for each in _objects(row, "entry.resource") if bundled else [row]:
            if each.get("resourceType") in kinds or not (bundled or in_folder):
                yield each


def _row(resource: dict[str, Any]) -> dict[str, Any]:
    for status in (
        text_of(resource, key)
        for key in ("status", "docStatus", "verificationStatus", "verificationStatus.coding.code")
    ):
        if why := next((_VOID[code] for code in status.split() if code in _VOID), None):
            raise _LeftOutError(why)
    kind, own = resource.get("resourceType"), f"{resource.get('resourceType')}/{resource.get('id')}"
    places = {"Patient": (PATIENT, "patient.reference"), "Encounter": (ENCOUNTER, "context.encounter.0.reference")}
    row = dict(resource)
    for (target, paths), key in zip(places.items(), ("subject", "encounter"), strict=True):
        given = own if kind == target else next(filter(None, (text_of(resource, path) for path in paths)), "")
        # One patient must not become two units by being named in two ways.
        found = _REFERENCE.fullmatch(given)
        reference = f"{target}/{found[2]}" if found and found[1] in (None, target) else None
        row[key] = next(iter(_objects(resource, key)), {}) | {"reference": reference}
    if kind in NOTES:
        row["text"] = _note(resource)
    return row


def _note(resource: dict[str, Any]) -> str:
    """A note's attachments are forms of the same text. Their data is dropped, so that it is not held twice."""
    attachments = _objects(resource, "content.attachment") + _objects(resource, "presentedForm")
    held = [(_content_type(each), each.pop("data")) for each in attachments if each.get("data")]
    for wanted in ("text/plain", "text/html", "application/xhtml+xml"):
        for kind, data in held:
            if kind.get_content_type() == wanted:
                text = _decoded(as_text(data), kind.get_content_charset())
                return text if wanted == "text/plain" else _Html.text_in(text)
    if conclusion := text_of(resource, "conclusion"):
        return conclusion
    if held:
        kind = held[0][0]
        raise _LeftOutError(f"hold {'a PDF' if kind.get_content_subtype() == 'pdf' else kind.get_content_type()}")
    raise _LeftOutError("only link to their text" if any("url" in each for each in attachments) else "have no text")


def _content_type(attachment: Mapping[str, Any]) -> Message:
    header = Message()
    header["Content-Type"] = " ".join(text_of(attachment, "contentType").split())[:200]
    return header


def _decoded(data: str, charset: str | None) -> str:
    try:
        return unix_lines(decode(base64.b64decode("".join(data.split()), validate=True), "", charset))
    except (ValueError, InputError):
        raise UnusableRowError("its attachment is not text in base64", "Export it again, as UTF-8.") from None


def _objects(resource: Mapping[str, Any], path: str) -> list[dict[str, Any]]:
    found = cell_of(resource, path)
    return [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]


class _Html(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []

    @staticmethod
    def text_in(markup: str) -> str:
        parser = _Html()
        parser.feed(markup)
        parser.close()
        return "\n".join(line for line in map(str.strip, "".join(parser.parts).split("\n")) if line)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.handle_endtag(tag)

    def handle_endtag(self, tag: str) -> None:
        self.parts += ["\n"] if tag in _BLOCKS else []

    def handle_data(self, data: str) -> None:
        self.parts += [] if self.cdata_elem else [data]
