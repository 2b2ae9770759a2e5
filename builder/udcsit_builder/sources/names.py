"""The spellings of splits and roles in file and directory names.

A role is the column in which a file's frame is stored: "gt" or "lq". A role word is a spelling of a role.
"""

import re
import unicodedata
from functools import lru_cache

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
GT_NAMES = ("gt", "groundtruth", "target", "targets", "hq")
LQ_NAMES = ("input", "inputs", "lq", "degraded", "udc")
UNAMBIGUOUS_ROLE_WORDS = frozenset((*GT_NAMES, *LQ_NAMES))
ROLES_BY_WORD = {
    **dict.fromkeys(GT_NAMES, "gt"),
    **dict.fromkeys(LQ_NAMES, "lq"),
    # These words may also describe a scene, as in input/low.
    **dict.fromkeys(("high", "sharp", "clean"), "gt"),
    **dict.fromkeys(("low", "blur", "blurry", "blurred", "noisy"), "lq"),
}
CONDITIONAL_GT_NAMES = {"normal": "low"}
"""Words that denote the GT only opposite the given input word. Elsewhere "normal" may be a scene or a normal map."""

_COMPOUND_NAMES = {
    name: (role_word, split_word)
    for role_word in ROLES_BY_WORD
    for split_word in SPLIT_NAMES
    for name in (role_word + split_word, split_word + role_word)
}
ROLE_WORDS_BY_DIRECTORY_NAME = {
    **{role_word: role_word for role_word in ROLES_BY_WORD},
    **{name: role_word for name, (role_word, _) in _COMPOUND_NAMES.items()},
}
"""The role word in the normalized form of a directory name such as GT or train_sharp."""
SPLITS_BY_DIRECTORY_NAME = {
    **SPLIT_NAMES,
    "testsub": "test",
    **{name: SPLIT_NAMES[split_word] for name, (_, split_word) in _COMPOUND_NAMES.items()},
}
"""The split in the normalized form of a directory name such as val or train_sharp."""

_SPLIT_TOKENS = SPLIT_NAMES | {"eval": "validation", "evaluation": "validation", "holdout": "test"}
_FILLER_TOKENS = ("data", "dataset", "set", "images", "imgs", "pairs", "split")
_SPLIT_TOKEN_PATTERN = re.compile(f"(?P<split>{'|'.join(_SPLIT_TOKENS)})({'|'.join(_FILLER_TOKENS)})?")
_TOKEN_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=4096)
def normalize_word(text: str) -> str:
    """Return `text` in NFKC form, casefolded, and without spaces and punctuation."""
    casefolded = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[\W_]+", "", casefolded)


def is_role_or_split_name(directory_name: str) -> bool:
    """Return whether `directory_name` denotes a role, a split or both."""
    normalized_name = normalize_word(directory_name)
    return normalized_name in ROLE_WORDS_BY_DIRECTORY_NAME or normalized_name in SPLITS_BY_DIRECTORY_NAME


@lru_cache(maxsize=4096)
def parse_split(directory_name: str, allow_other_words: bool) -> str | None:
    """Return the one split that a name such as `test_data` or `eval15` contains, or None.

    With `allow_other_words`, the name may also have unrelated words, as `RealBlur_test` does.
    """
    tokens = [token.lower() for token in _TOKEN_PATTERN.findall(directory_name)]
    matches = [_SPLIT_TOKEN_PATTERN.fullmatch(token) for token in tokens if token not in _FILLER_TOKENS]
    if not allow_other_words and not all(matches):
        return None
    splits = {_SPLIT_TOKENS[match["split"]] for match in matches if match}
    return splits.pop() if len(splits) == 1 else None


def split_path(path: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into its components, without any that are empty, "." or ".."."""
    return tuple(part for part in re.split(r"[/\\]", path) if part not in ("", ".", ".."))
