"""The contact sheet of an audit: one row of thumbnails for each group."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from fairad.data.images import encode_jpeg, read_image
from fairad_schemas.audits import AuditGroup, AuditGroupMember

THUMBNAIL_SIZE = 176
_MAX_ROW_COUNT = 100
_MIN_COLUMN_COUNT = 4
_MAX_COLUMN_COUNT = 8
_MAX_PATH_LENGTH = 28
_FONT_SIZE = 12
_PADDING = 8
_LINE_HEIGHT = 16
_ROW_HEIGHT = THUMBNAIL_SIZE + 3 * _LINE_HEIGHT + 2 * _PADDING
_COLUMN_WIDTH = THUMBNAIL_SIZE + _PADDING
_CONFLICT_COLOR = "#b3261e"
_CAPTION_COLOR = "#444"


def render_contact_sheet(groups: Sequence[AuditGroup], thumbnails: Mapping[str, bytes]) -> Image.Image:
    visible_groups = groups[:_MAX_ROW_COUNT]
    max_group_size = max(len(group.members) for group in visible_groups)
    column_count = min(max(max_group_size, _MIN_COLUMN_COUNT), _MAX_COLUMN_COUNT)
    sheet_size = (column_count * _COLUMN_WIDTH + _PADDING, len(visible_groups) * _ROW_HEIGHT + _PADDING)
    sheet = Image.new("RGB", sheet_size, "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(_FONT_SIZE)
    for row, group in enumerate(visible_groups):
        top = _PADDING + row * _ROW_HEIGHT
        title = f"Group {row + 1} of {len(groups)}: {len(group.members)} images"
        if group.conflict_description:
            draw.text((_PADDING, top), f"{title}, {group.conflict_description}", _CONFLICT_COLOR, font)
        else:
            draw.text((_PADDING, top), title, "black", font)
        for column, member in enumerate(_order_members(group)[:column_count]):
            left = _PADDING + column * _COLUMN_WIDTH
            thumbnail = Image.open(io.BytesIO(thumbnails[member.path]))
            sheet.paste(thumbnail, (left, top + _LINE_HEIGHT))
            label = "anomalous" if member.is_anomaly else "normal"
            caption = f"{member.path[-_MAX_PATH_LENGTH:]}\n{member.partition}, {label}"
            draw.text((left, top + _LINE_HEIGHT + thumbnail.height + 2), caption, _CAPTION_COLOR, font)
    return sheet


def crop_contact_sheet(file: Path, group_count: int) -> bytes:
    """Return the first `group_count` rows as JPEG. Groups with a conflict come first."""
    return encode_jpeg(read_image(file, str(file))[: group_count * _ROW_HEIGHT + _PADDING])


def _order_members(group: AuditGroup) -> list[AuditGroupMember]:
    """Put one member of each partition and label first, so that a truncated row still shows the conflict."""
    representatives = {(member.partition, member.is_anomaly): member for member in group.members}
    return list(dict.fromkeys([*representatives.values(), *group.members]))
