"""The built-in rules. Importing this registers them."""

from padcollate.rules.base import ArrayRule, Rule
from padcollate.rules.bucket import Bucket
from padcollate.rules.keep import Keep
from padcollate.rules.pack_rows import PackRows
from padcollate.rules.pack_sequence import PackSequence
from padcollate.rules.pad import Pad
from padcollate.rules.ragged import Ragged
from padcollate.rules.sparse import Sparse
from padcollate.rules.stack import Stack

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
