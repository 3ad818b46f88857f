"""Infer a label, a split and a content type from the tokens of a directory name."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from fairad.data.manifest import PredefinedSplit
from fairad.data.text_normalization import parse_token_set

BinaryLabel = Literal["good", "bad"]

MASK_TOKENS = parse_token_set(
    "mask masks gt groundtruth label labels seg segmentation segmentations ann anns annot annotation annotations"
)

_NORMAL_TOKENS = parse_token_set(
    "good goods ok okay normal normals pass passed nominal healthy intact flawless accepted conforming undamaged "
    "nodefect nodefects nondefect nondefective defectfree faultless io gut bueno 良品 正常 合格"
)
_GENERIC_ANOMALY_TOKENS = parse_token_set(
    "bad ng nok ko nio fail failed def defect defects defective defected anomaly anomalies anomalous abnormal "
    "reject rejects rejected faulty nonconforming notgood notok schlecht defekt 不良 不良品 异常 異常 缺陷 不合格"
)
_ANOMALY_TOKENS = _GENERIC_ANOMALY_TOKENS | parse_token_set("fault faults flaw flaws flawed damage damaged broken")
_NEGATION_TOKENS = parse_token_set("no non not without nicht kein keine ohne sans pas sin")
_LABEL_TOKENS = _NORMAL_TOKENS | _ANOMALY_TOKENS | _NEGATION_TOKENS | {"free"}
_GENERIC_LABEL_TOKENS = _NORMAL_TOKENS | _GENERIC_ANOMALY_TOKENS | _NEGATION_TOKENS | {"free", "parts"}
SPLITS_BY_TOKEN: dict[str, PredefinedSplit] = {
    **dict.fromkeys(parse_token_set("train training"), "train"),
    **dict.fromkeys(parse_token_set("val valid validation validate"), "validation"),
    **dict.fromkeys(parse_token_set("test tests testing"), "test"),
}
_IMAGE_TOKENS = parse_token_set(
    "image images img imgs photo photos pictures pics rgb jpeg jpg data dataset set samples public"
)
_NEUTRAL_TOKENS = parse_token_set(
    "part parts piece pieces item items product products unit units sample example examples case cases class picture "
    "frames patches tiles crops cropped resized augmented aug raw original png bmp tif tiff front back rear side top "
    "bottom left right view cam camera batch lot all only known new extra quality found detected teile bilder"
)
"""Words that can accompany a normal label without changing its meaning."""
_UNCERTAINTY_TOKENS = parse_token_set(
    "false falsely maybe unsure uncertain possibly probably almost nearly pred predicted"
)
_DEFECT_TYPE_TOKENS = parse_token_set(
    "crack cracks scratch scratches dent dents hole holes stain stains rust corrosion blemish error missing"
)
_MAX_ABBREVIATION_LENGTH = 2
_UNAMBIGUOUS_MASK_TOKENS = parse_token_set("mask masks groundtruth gt")
_MASK_QUALIFIER_TOKENS = parse_token_set("class object pixel binary maps json xml txt yolo coco voc labelme")
_DEPTH_TOKENS = parse_token_set("xyz depth depths pcd pointcloud pointclouds maps")
_UNLABELED_TOKENS = parse_token_set(
    "unsorted unlabelled unlabeled unknown unsure uncertain maybe review todo backup tmp temp misc"
)
_POSSIBLY_NORMAL_TOKENS = parse_token_set(
    "gold golden reference ref perfect clean fine correct baseline control negative regular standard"
)
_POSSIBLY_NORMAL_PREFIXES = ("good", "ok", "normal")
_OUTPUT_TOKENS = parse_token_set(
    "heatmap heatmaps overlay overlays prediction predictions result results output outputs fairad maps"
)
_DOCUMENTATION_TOKENS = parse_token_set("demo doc docs documentation assets figures figs screenshots readme media")


@dataclass(frozen=True)
class ParsedDirectoryName:
    label: BinaryLabel | None
    """`good` only if the name as a whole means normal."""
    is_label_only: bool
    """The name gives a label but no defect type, as `bad` and `NG_images` do."""
    has_conflicting_labels: bool
    """The name has both labels or questions its label, as `broken_or_good`, `false_ok` and `OK?` do."""
    has_qualified_normal_label: bool
    """The name has a normal word and an unknown one: `good_bottles` is normal, but `ok_stamp_missing` is not."""
    split: PredefinedSplit | None
    is_mask_directory: bool
    is_depth_directory: bool
    is_unlabeled_directory: bool
    is_possibly_normal: bool
    """True for names such as `golden` or `goodparts`, which are too ambiguous to be a label or a defect type."""
    is_output_directory: bool
    is_documentation_directory: bool
    is_private_test_directory: bool
    pairing_key: str
    """The name without image and mask tokens, which is equal for a mask directory and its image directory."""

    @property
    def is_generic_container(self) -> bool:
        """True for names such as `images` or `train`, which imply no label or defect type."""
        is_unlabeled_split = self.split is not None and self.label is None
        return not self.is_mask_directory and (not self.pairing_key or is_unlabeled_split)


@dataclass(frozen=True)
class _LabelAnalysis:
    labels: frozenset[BinaryLabel]
    qualifiers: frozenset[str]
    """The words that are neither part of a label nor neutral."""
    is_conflicting: bool


def tokenize_name(name: str) -> list[str]:
    """Split at separators, digits and camel-case boundaries. `ground truth` and `heat map` are one token each."""
    text = unicodedata.normalize("NFKC", name)
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text).casefold()
    text = re.sub(r"(ground|heat)[\W_]*(truth|map)s?", r"\1\2", text)
    return re.findall(r"\d+|[^\W\d_]+", text)


@lru_cache(maxsize=4096)
def parse_directory_name(name: str) -> ParsedDirectoryName:
    tokens = tokenize_name(name)
    words = {token for token in tokens if not token.isdigit()}
    content_words = words - _IMAGE_TOKENS - SPLITS_BY_TOKEN.keys()
    analysis = _analyze_label(name)
    has_qualified_normal_label = analysis.labels == {"good"} and bool(analysis.qualifiers)
    has_label = bool(analysis.labels) and not analysis.is_conflicting and not has_qualified_normal_label
    splits = {SPLITS_BY_TOKEN[word] for word in words & SPLITS_BY_TOKEN.keys()}
    is_split = len(splits) == 1 and content_words <= _LABEL_TOKENS | MASK_TOKENS

    has_only_mask_words = content_words <= MASK_TOKENS | _MASK_QUALIFIER_TOKENS | _LABEL_TOKENS
    is_mask_directory = not words.isdisjoint(MASK_TOKENS if has_only_mask_words else _UNAMBIGUOUS_MASK_TOKENS)
    ignored_tokens = _IMAGE_TOKENS
    if is_mask_directory:
        ignored_tokens |= MASK_TOKENS | _MASK_QUALIFIER_TOKENS
    key_tokens = [SPLITS_BY_TOKEN.get(token, token) for token in tokens if token not in ignored_tokens]

    def has_only_words(vocabulary: frozenset[str]) -> bool:
        return bool(content_words) and content_words <= vocabulary

    has_normal_prefix = name.casefold().startswith(_POSSIBLY_NORMAL_PREFIXES)
    return ParsedDirectoryName(
        label=next(iter(analysis.labels)) if has_label else None,
        is_label_only=content_words <= _GENERIC_LABEL_TOKENS and words == set(tokens),
        has_conflicting_labels=analysis.is_conflicting,
        has_qualified_normal_label=has_qualified_normal_label,
        split=next(iter(splits)) if is_split else None,
        is_mask_directory=is_mask_directory,
        is_depth_directory=has_only_words(_DEPTH_TOKENS),
        is_unlabeled_directory=not words.isdisjoint(_UNLABELED_TOKENS),
        is_possibly_normal=has_normal_prefix or not words.isdisjoint(_POSSIBLY_NORMAL_TOKENS),
        is_output_directory=has_only_words(_OUTPUT_TOKENS) and content_words != {"maps"},
        is_documentation_directory=has_only_words(_DOCUMENTATION_TOKENS),
        is_private_test_directory=tokens[:2] == ["test", "private"],
        pairing_key=" ".join(key_tokens) if tokens else name,
    )


def infer_label_among(name: str, sibling_names: Iterable[str]) -> BinaryLabel | None:
    """Return the label of `name`. `good_weld` is normal if `sibling_names` have `bad_weld` and no plain normal name."""
    parsed_name = parse_directory_name(name)
    if not parsed_name.has_qualified_normal_label or parsed_name.has_conflicting_labels:
        return parsed_name.label
    qualifiers = _analyze_label(name).qualifiers
    if not qualifiers.isdisjoint(_DEFECT_TYPE_TOKENS | _UNLABELED_TOKENS):
        return None
    sibling_labels = {sibling: parse_directory_name(sibling).label for sibling in sibling_names}
    has_counterpart = any(
        label == "bad" and _analyze_label(sibling).qualifiers == qualifiers for sibling, label in sibling_labels.items()
    )
    return "good" if has_counterpart and "good" not in sibling_labels.values() else None


def get_mentioned_label(name: str) -> BinaryLabel | None:
    """Return the label that occurs in `name`, whatever its other words are. It is for suggestions only."""
    analysis = _analyze_label(name)
    return None if analysis.is_conflicting else next(iter(analysis.labels), None)


def contains_mask_directory(directories: Iterable[str]) -> bool:
    return any(parse_directory_name(name).is_mask_directory for name in directories)


def strip_negation_prefix(name: str) -> str | None:
    """Return `crack` for `no_crack`, and None for a name that is not a negation."""
    tokens = tokenize_name(name)
    return " ".join(tokens[1:]) if len(tokens) > 1 and tokens[0] in _NEGATION_TOKENS else None


@lru_cache(maxsize=4096)
def get_directory_pattern(directories: tuple[str, ...]) -> tuple[str, ...]:
    """Replace numbered words by `#`: directories such as `kos01` and `kos02` contain the same type of files."""
    return tuple(re.sub(r"[^\W_]*\d[^\W_]*", "#", name) for name in directories)


@lru_cache(maxsize=4096)
def _analyze_label(name: str) -> _LabelAnalysis:
    tokens = tokenize_name(name)
    labels: set[BinaryLabel] = set()
    qualifiers: set[str] = set()
    has_distant_negation = False
    index = 0
    while index < len(tokens):
        label, token_count = _match_label_phrase(tokens, index)
        if label:
            labels.add(label)
            has_distant_negation |= not qualifiers.isdisjoint(_NEGATION_TOKENS)  # `not_a_defect`
        elif not _is_neutral_token(tokens[index]):
            qualifiers.add(tokens[index])
        index += token_count
    symbols = set(re.findall(r"[^\w\s\-.,:/#+&=@'()\[\]]", unicodedata.normalize("NFKC", name)))
    is_uncertain = (
        has_distant_negation
        or not qualifiers.isdisjoint(_UNCERTAINTY_TOKENS)
        or "?" in symbols
        or ("good" in labels and bool(symbols))  # `!ok` and `~ok`
    )
    return _LabelAnalysis(frozenset(labels), frozenset(qualifiers), len(labels) > 1 or (bool(labels) and is_uncertain))


def _match_label_phrase(tokens: list[str], index: int) -> tuple[BinaryLabel | None, int]:
    """Return the label of the phrase that starts at `index`, and its token count. Any other token gives `(None, 1)`."""
    token, following = [*tokens[index : index + 2], "", ""][:2]
    if token in _NEGATION_TOKENS:
        label, token_count = _match_label_phrase(tokens, index + 1)
        if label:
            return ("good" if label == "bad" else "bad"), token_count + 1
        return None, 1
    if token == "n" and following in ("ok", "io"):
        return "bad", 2
    if following == "free":
        is_dataset_prefix = index == 0 and len(token) <= _MAX_ABBREVIATION_LENGTH  # `MT_Free`
        if is_dataset_prefix or token in _ANOMALY_TOKENS or token in _DEFECT_TYPE_TOKENS:
            return "good", 2
    if token in _NORMAL_TOKENS or (
        token == "free" and (not following or following.isdigit() or following in _IMAGE_TOKENS)
    ):
        return "good", 1
    return ("bad" if token in _ANOMALY_TOKENS else None), 1


def _is_neutral_token(token: str) -> bool:
    is_identifier = token.isdigit() or (len(token) == 1 and token.isascii() and token != "n")
    vocabularies = (_NEUTRAL_TOKENS, _IMAGE_TOKENS, SPLITS_BY_TOKEN, MASK_TOKENS)
    return is_identifier or any(token in vocabulary for vocabulary in vocabularies)
