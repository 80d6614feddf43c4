"""Keep the loader's state in a trainer's checkpoint, and tell the trainer where that leaves it."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from padcollate.loading.loader import Loader

_FILE = "loader_state.json"
_START_AN_EPOCH = (
    "To take only the weights and the optimizer from it, and start an epoch, pass "
    "ignore_data_skip=True in the training arguments."
)


class Resume(NamedTuple):
    global_step: int
    epoch: int
    # This rank's batches in the rest of that epoch. None for a stream.
    batches_left: int | None

    def extra_steps(self, epoch_steps: int, accumulation: int) -> int:
        """The steps that were taken, less those that today's ranks and limits would have taken."""
        if self.batches_left is None:
            return 0
        steps_left = math.ceil(self.batches_left / accumulation)
        return self.global_step + steps_left - (self.epoch + 1) * epoch_steps

    def counts(self, epoch_steps: int, accumulation: int) -> dict[str, int]:
        """The arguments with which `Trainer._run_epoch` takes just the batches that are left."""
        if self.batches_left is None:
            return {}
        steps_left = math.ceil(self.batches_left / accumulation)
        skipped = max(0, epoch_steps - steps_left)
        return {
            "steps_trained_in_current_epoch": skipped * accumulation,
            "steps_in_epoch": skipped * accumulation + self.batches_left,
            "num_update_steps_per_epoch": skipped + steps_left,
        }


def save(folder: Path, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _FILE).write_text(json.dumps(state), "utf-8")


def load(checkpoint: Any, output_dir: str, loader: Loader) -> Resume:
    """`checkpoint` is a folder, or True for the last one."""
    from transformers.trainer_utils import get_last_checkpoint

    folder = Path(get_last_checkpoint(output_dir) if checkpoint is True else checkpoint)
    if not (folder / _FILE).exists():
        raise ValueError(
            f"{folder} has no {_FILE}, so it is not known which samples are left. It was saved "
            f"without TrainerMixin. {_START_AN_EPOCH}"
        )
    try:
        loader.load_state_dict(json.loads((folder / _FILE).read_bytes()))
    except ValueError as error:
        raise ValueError(f"Cannot resume from {folder}. {error}\n{_START_AN_EPOCH}") from None
    global_step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
    if isinstance(loader.dataset, IterableDataset):
        return Resume(global_step, loader.epoch, None)
    rest = loader._progress.upcoming()
    return Resume(global_step, loader.epoch, len(rest.steps.numbers) - rest.position)
