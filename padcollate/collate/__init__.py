"""Walk the samples and apply a rule to each field. Importing this registers the built-in rules."""

from padcollate.collate.collator import Collate
from padcollate.collate.drop_in import default_collate
from padcollate.collate.rules.base import ArrayRule, Rule
from padcollate.collate.rules.dense import Bucket, Pad, Stack
from padcollate.collate.rules.each import Each
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.joined import PackRows, PackSequence, Ragged
from padcollate.collate.rules.maybe import Maybe
from padcollate.collate.rules.sparse import Sparse

__all__ = [
    "ArrayRule",
    "Bucket",
    "Collate",
    "Each",
    "Keep",
    "Maybe",
    "PackRows",
    "PackSequence",
    "Pad",
    "Ragged",
    "Rule",
    "Sparse",
    "Stack",
    "default_collate",
]
