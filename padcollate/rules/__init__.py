"""The built-in rules. Importing this registers them."""

from padcollate.rules.base import ArrayRule, Rule
from padcollate.rules.dense import Bucket, Pad, Stack
from padcollate.rules.function import Keep
from padcollate.rules.joined import PackRows, PackSequence, Ragged
from padcollate.rules.sparse import Sparse

__all__ = [
    "ArrayRule",
    "Bucket",
    "Keep",
    "PackRows",
    "PackSequence",
    "Pad",
    "Ragged",
    "Rule",
    "Sparse",
    "Stack",
]
