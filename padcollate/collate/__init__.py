"""Walk the samples and apply a rule to each field."""

from padcollate.collate.collator import Collate
from padcollate.collate.default import default_collate
from padcollate.collate.each import Each
from padcollate.collate.maybe import Maybe

__all__ = ["Collate", "Each", "Maybe", "default_collate"]
