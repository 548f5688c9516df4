"""The HTML page that shows an audit's samples. It is one file, without scripts or links."""

import io
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from muap_fast.auditing.findings import AuditRow, Findings, IssueKind
from muap_fast.auditing.inputs import AuditInputs
from muap_fast.modalities.image.preprocessing import make_preview
from muap_fast.modalities.image.sources import BadImageError, ImageSource

MAX_SECTION_SAMPLES = 120  # for each kind of issue
THUMBNAIL_SIZE = 192  # pixels


class _SampleView(NamedTuple):
    id: str
    split_name: str
    labels: tuple[str, ...]
    text: str | None
    cells: list[str]  # "name: value" for each feature column that is not blank
    previews: list[str | None]  # a result of `_encode_preview` for each image that the sample has


class _Card(NamedTuple):
    row: AuditRow
    samples: list[_SampleView]  # the sample of `row`, and then its duplicate if the section is about those


class _Section(NamedTuple):
    sample_count: int
    cards: list[_Card]


def _encode_preview(image: ImageSource) -> str | None:
    """Returns a JPEG file in base64, or None for a file that is no image, such as region features."""
    with suppress(BadImageError), io.BytesIO() as buffer:
        make_preview(image, THUMBNAIL_SIZE).save(buffer, "JPEG", quality=85)
        return b64encode(buffer.getvalue()).decode()
    return None


def _build_sample_view(inputs: AuditInputs, index: int) -> _SampleView:
    split = inputs.split
    assert split.labels is not None
    images = [column[index] for column in (split.images, *split.extras.images)]
    previews = [_encode_preview(image) for image in images if image is not None]
    feature_columns = zip(inputs.extra_schema.feature_names, split.extras.features, strict=True)
    cells = [f"{name}: {column[index]}" for name, column in feature_columns if column[index] is not None]
    split_name = str(inputs.split_names[index])
    return _SampleView(split.ids[index], split_name, split.labels[index], split.texts[index], cells, previews)


def _build_section(findings: Findings, rows: Mapping[int, AuditRow], kind: IssueKind) -> _Section:
    sample_indices = [index for index, row in rows.items() if kind in row["issues"]]
    cards = []
    for index in sample_indices[:MAX_SECTION_SAMPLES]:
        view_indices = [index, findings.conflicts[index].other_index] if kind == "conflicting_duplicate" else [index]
        cards.append(_Card(rows[index], [_build_sample_view(findings.inputs, member) for member in view_indices]))
    return _Section(len(sample_indices), cards)


def render_page(findings: Findings, rows: Mapping[int, AuditRow], summary_lines: list[str]) -> str:
    """`rows` is the result of `Findings.build_rows`."""
    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    sections = {kind: _build_section(findings, rows, kind) for kind in findings.get_issue_masks()}
    return environment.get_template("audit.html.jinja").render(sections=sections, summary_lines=summary_lines)
