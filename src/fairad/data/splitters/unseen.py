"""`+frozen`: a stored model is tested on all images except the groups that it has seen."""

from dataclasses import dataclass

from fairad.data.splitters.base import Split, SplitInput, SplitResult
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.metadata import SeenImage


@dataclass(frozen=True)
class UnseenSplitter:
    seen_images: frozenset[SeenImage]
    excluded_paths: frozenset[str] = frozenset()
    """Images that an earlier test found to be in a seen group."""
    required_checks = ("unseen_only",)

    def split(self, data: SplitInput) -> SplitResult:
        seen_images = self.seen_images | data.reference_images
        seen_hashes = {image.pixel_sha256 for image in seen_images}
        seen_groups = {image.given_group for image in seen_images} - {None}
        seen_members = {
            data.groups[sample.path]: sample.path
            for sample in data.category.samples
            if data.pixel_hashes[sample.path] in seen_hashes
            or sample.group in seen_groups
            or sample.path in self.excluded_paths
        }
        paths = [sample.path for sample in data.category.samples]
        leaks = {path: seen_members[data.groups[path]] for path in paths if data.groups[path] in seen_members}
        # Models that exclude different images have different test sets, so their protocol names must differ.
        exclusion_digest = compute_short_digest(list(leaks))[:8] if leaks else None
        return SplitResult(
            split=Split(fit=[], validation=[], test=[path for path in paths if path not in leaks]),
            protocol=data.protocol.model_copy(update={"frozen": True, "seen": exclusion_digest}),
            leaks=leaks,
            seen_images=tuple(sorted(seen_images, key=lambda image: (image.pixel_sha256, image.given_group or ""))),
        )
