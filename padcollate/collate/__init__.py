"""Walk the samples and apply a rule to each field."""

from padcollate.collate.collator import Collate
from padcollate.collate.drop_in import default_collate
from padcollate.collate.nested.each import Each
from padcollate.collate.nested.maybe import Maybe

__all__ = ["Collate", "Each", "Maybe", "default_collate"]
