"""`TrainerMixin`: a loader, fair losses and exact evaluation for the trainers of transformers."""
