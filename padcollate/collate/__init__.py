"""Walk the samples and apply a rule to each field."""

from padcollate.collate.collator import Collate

__all__ = ["Collate"]
