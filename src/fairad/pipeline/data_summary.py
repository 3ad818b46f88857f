"""The messages that tell the user how a category was read and split, before anything is fitted."""

from collections.abc import Collection

from fairad.data.annotations.loco import find_defects_config
from fairad.data.manifest import summarize_category
from fairad.detectors.spec import DetectorSpec
from fairad.pipeline.prepared_category import PreparedCategory
from fairad_schemas.errors import format_truncated_list, pluralize_count
from fairad_schemas.mask_rules import OUTSIDE_REGION
from fairad_schemas.protocols import InspectionProtocol

_MIN_REPORTED_DOWNSCALE_FACTOR = 1.05


def summarize_prepared_category(
    data: PreparedCategory, requested_protocol: InspectionProtocol, specs: Collection[DetectorSpec] = ()
) -> list[str]:
    messages = list(summarize_category(data.category))
    if data.protocol.image_only and not requested_protocol.image_only:
        messages.append("There are no masks, so only image scores are evaluated, with no pixel metrics.")
    messages += _describe_groups(data)
    messages += _describe_masks(data)
    messages += [describe_input_size(data, spec) for spec in specs]
    return messages


def _describe_groups(data: PreparedCategory) -> list[str]:
    messages = []
    image_count = len(data.image_metadata)
    if data.protocol.frozen and data.leaks:
        paths = format_truncated_list(list(data.leaks))
        messages.append(f"Excluded, since the model has seen them or their parts: {paths}.")
    elif data.leaks:
        paths = format_truncated_list(list(data.leaks))
        messages.append(f"Excluded, since they show a part that is also in a later partition: {paths}.")
    if data.has_near_duplicate_groups:
        group_count = pluralize_count(data.count_groups(data.image_metadata), "separate part")
        messages.append(f"With near-duplicates grouped, there are {group_count} in the {image_count:,} images.")
    if data.protocol.unlinked:
        messages.append("Near-duplicates are not grouped, so views of one part may be in different partitions.")
    duplicate_count = image_count - len({metadata.pixel_sha256 for metadata in data.image_metadata.values()})
    if duplicate_count:
        messages.append(f"Exact copies of another image: {duplicate_count:,}. Each is in its original's partition.")
    return messages


def _describe_masks(data: PreparedCategory) -> list[str]:
    messages = []
    mask_rules = {path: data.image_metadata[path].mask.rule for path in data.split.test}
    if data.pixel_exclusions:
        exclusions = [
            f"{path} ({'empty mask' if rule == 'empty' else 'too small'})"
            for path, rule in data.pixel_exclusions.items()
        ]
        messages.append(
            f"Excluded from the pixel metrics, and counted in the image metrics: {format_truncated_list(exclusions)}."
        )
    if outside_paths := [path for path, rule in mask_rules.items() if rule == OUTSIDE_REGION]:
        messages.append(
            f"These defects are outside the region, and still count: {format_truncated_list(outside_paths)}."
        )
    if box_count := sum(rule == "box" for rule in mask_rules.values()):
        messages.append(
            f"The defects of {pluralize_count(box_count, 'image')} are annotated as boxes, which inflate pixel metrics."
        )
    if find_defects_config(data.category) and not data.loco_config_file and not data.protocol.image_only:
        messages.append("LOCO's sPRO is defined at the native resolution: --set protocol.resolution=native adds it.")
    return messages


def describe_input_size(data: PreparedCategory, spec: DetectorSpec) -> str:
    preprocessing = data.build_preprocessing(spec)
    height, width = data.median_shape
    subject = f"a {width}×{height} image"
    if data.region:
        subject = f"the region of {subject}"
    input_height, input_width = preprocessing.input_shape
    input_size = f"at {input_width}×{input_height}"
    if preprocessing.tile:
        tile_count = len(preprocessing.get_tile_boxes(data.median_shape))
        input_size = f"as {pluralize_count(tile_count, 'tile')} of {input_width}×{input_height}"
    factor = preprocessing.compute_downscale_factor(data.median_shape)
    scaling = f"downscaled {factor:.1f} times" if factor >= _MIN_REPORTED_DOWNSCALE_FACTOR else "in full detail"
    return f"{spec.label} sees {subject} {input_size}, {scaling}."
