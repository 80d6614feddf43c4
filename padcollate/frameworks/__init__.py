"""What padcollate knows of Accelerate, Lightning and torchdata. It imports none of them."""
