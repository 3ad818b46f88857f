"""Normalize spelling variants of names and labels, and detect placeholders for unknown values."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from anyascii import anyascii


def parse_token_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNKNOWN_VALUE_TOKENS = parse_token_set(
    "unknown unidentified unattributed unrecorded anonymous anon anonyme anoniem anonieme anonym anonymer anonymus "
    "anonimo anonima anonimowy unbekannt unbekannte unbekannter onbekend onbekende inconnu inconnue ignoto "
    "sconosciuto desconocido desconhecido okand ukendt ukjent tuntematon nieznany neznamy ismeretlen neizvestnyy "
    "不詳 不详 作者不詳 作者不明 佚名 미상"
)
_PLACEHOLDERS = UNKNOWN_VALUE_TOKENS | {"", "n a", "n n", "none", "null", "nan", "not known", "tbd"}
_TRANSLITERATED_CHARACTER_PATTERN = re.compile("[\u0080-\u052f\u1e00-\u1fff]")


def extract_normalized_tokens(text: str) -> list[str]:
    """Return case-folded tokens without punctuation, with Latin, Greek and Cyrillic transliterated to ASCII."""
    text = unicodedata.normalize("NFKC", text)
    text = _TRANSLITERATED_CHARACTER_PATTERN.sub(lambda match: anyascii(match[0]), text)
    return re.sub(r"[\W_]+", " ", text.casefold()).split()


def is_placeholder(text: str) -> bool:
    return " ".join(extract_normalized_tokens(text)) in _PLACEHOLDERS


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def compute_canonical_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to the most frequent one that differs from it only in case, whitespace or a final period.

    Single characters are not merged, since `a` and `A` are different classes in handwriting datasets.
    """
    label_counts = Counter(labels)
    variants_by_key = defaultdict(list)
    for label in sorted(label_counts, key=lambda label: (-label_counts[label], label)):
        key = normalize_text(label).removesuffix(".") if len(label) > 1 else label
        variants_by_key[key].append(label)
    return {label: variants[0] for variants in variants_by_key.values() for label in variants}


def format_spelling_notes(canonical_spellings: Mapping[str, str]) -> list[str]:
    return [
        f"'{label}' was read as '{canonical_label}'."
        for label, canonical_label in sorted(canonical_spellings.items())
        if label != canonical_label
    ]
