"""Infer an image's label and split from the names of its parent directories and their siblings."""

from dataclasses import dataclass

from fairad.data.directory_names import BinaryLabel, parse_directory_name, strip_negation_prefix, tokenize_name
from fairad.data.label_overrides import PathComponents
from fairad.data.layouts.directory_tree import DirectoryTree
from fairad.data.manifest import PredefinedSplit

_POSSIBLY_NORMAL_REASON = "may be good, or may be a defect type"


@dataclass(frozen=True)
class DirectoryLabel:
    """A label, an ambiguity that the user must resolve, or neither if the directory names are uninformative."""

    label: BinaryLabel | None = None
    reason: str = ""
    """The ledger reason for `label`."""
    defect_type: str | None = None
    ambiguity_reason: str = ""
    ambiguous_directory: PathComponents = ()


def infer_split(directories: PathComponents) -> PredefinedSplit | None:
    """Return the split of the outermost directory that names one."""
    for name in directories:
        if split := parse_directory_name(name).split:
            return split
    return None


def infer_directory_label(
    directory: PathComponents, category_root: PathComponents, tree: DirectoryTree
) -> DirectoryLabel:
    """Return the label of the images directly inside `directory`."""
    ancestors = [directory[:depth] for depth in range(len(category_root) + 1, len(directory) + 1)]
    overridden_ancestors = [ancestor for ancestor in ancestors if tree.get_label_override(ancestor)]
    if overridden_ancestors:  # the innermost override hides the names above it
        ancestors = [ancestor for ancestor in ancestors if len(ancestor) > len(overridden_ancestors[-1])]

    for ancestor in ancestors:
        parsed_name = parse_directory_name(ancestor[-1])
        if parsed_name.is_output_directory:
            return _create_ambiguity(ancestor, "may contain a program's output instead of dataset images")
        if parsed_name.has_conflicting_labels and not tree.has_normal_descendant(ancestor):
            return _create_ambiguity(ancestor, "has a name that may mean either good or bad")
        if parsed_name.has_qualified_normal_label and not _is_qualified_name_resolved(ancestor, category_root, tree):
            return _create_ambiguity(ancestor, _POSSIBLY_NORMAL_REASON)

    if labeled_ancestors := [ancestor for ancestor in ancestors if tree.get_label(ancestor)]:
        label = tree.get_label(labeled_ancestors[0])
        name = labeled_ancestors[0][-1]
        for ancestor in labeled_ancestors:
            if tree.get_label(ancestor) != label:
                return _create_ambiguity(ancestor, f"has a name that contradicts its parent directory {name}")
        return DirectoryLabel(label, f"in the folder {name}", name if label == "bad" else None)
    if overridden_ancestors:
        label = tree.get_label_override(overridden_ancestors[-1])
        name = overridden_ancestors[-1][-1]
        return DirectoryLabel(label, f"--{label}", name if label == "bad" else None)
    return _infer_label_from_siblings(ancestors, category_root, tree)


def _is_qualified_name_resolved(directory: PathComponents, category_root: PathComponents, tree: DirectoryTree) -> bool:
    """A name such as `normal_lighting` needs no option inside a normal directory, or if it contains one."""
    lineage = (directory[:depth] for depth in range(len(category_root) + 1, len(directory) + 1))
    return tree.has_normal_descendant(directory) or any(tree.get_label(ancestor) == "good" for ancestor in lineage)


def _infer_label_from_siblings(
    ancestors: list[PathComponents], category_root: PathComponents, tree: DirectoryTree
) -> DirectoryLabel:
    """A directory next to a normal one is a defect type, unless its name or a sibling's makes that doubtful."""
    candidates = [ancestor for ancestor in ancestors if not parse_directory_name(ancestor[-1]).is_generic_container]
    for directory in reversed(candidates):
        name = directory[-1]
        if parse_directory_name(name).is_unlabeled_directory:
            return _create_ambiguity(directory, "has a name that implies no label")
        if tree.has_normal_descendant(directory):
            break
        normal_sibling = tree.find_normal_subdirectory(directory[:-1])
        is_in_test_split = directory == candidates[0] and infer_split(directory[len(category_root) :]) == "test"
        if not normal_sibling and not (is_in_test_split and tree.has_normal_descendant(category_root)):
            continue

        sibling_names = [sibling[-1] for sibling in tree.list_image_subdirectories(directory[:-1])]
        for sibling_name in sibling_names:
            if _is_generic_anomaly_name(sibling_name):
                return _create_ambiguity(directory, f"is next to the directory {sibling_name}, so it is no defect type")
        if _is_negation_of_sibling(name, sibling_names) or parse_directory_name(name).is_possibly_normal:
            return _create_ambiguity(directory, _POSSIBLY_NORMAL_REASON)
        normal_images = f"the folder {normal_sibling}" if normal_sibling else "good images"
        return DirectoryLabel("bad", f"a defect type, beside {normal_images}", name)
    return DirectoryLabel()


def _create_ambiguity(directory: PathComponents, reason: str) -> DirectoryLabel:
    return DirectoryLabel(ambiguity_reason=reason, ambiguous_directory=directory)


def _is_generic_anomaly_name(name: str) -> bool:
    parsed_name = parse_directory_name(name)
    return parsed_name.label == "bad" and parsed_name.is_label_only


def _is_negation_of_sibling(name: str, sibling_names: list[str]) -> bool:
    negated_name = strip_negation_prefix(name)
    return negated_name is not None and any(negated_name == " ".join(tokenize_name(other)) for other in sibling_names)
