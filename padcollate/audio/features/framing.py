"""Cut waveforms into frames: a padded batch on any device, or many CPU clips at speed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from padcollate.audio.features.kernels import work_buffer

# torch's names for the ways to extend a clip, and NumPy's.
PAD_MODES = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}
# For clips whose frames hold fewer samples than this, one gather is quicker than a call for each.
_GATHER_BELOW = 48 * 1024


def is_number(samples: Any) -> bool:
    """True for an int or a compiler's symbolic one, which cannot be multiplied by a bool."""
    return isinstance(samples, (int, torch.SymInt))


@dataclass(frozen=True)
class Framing:
    """Where a clip's frames lie. A number of samples may be an int, an array or a tensor."""

    n_fft: int
    hop: int
    # A clip gets `pad` zeros at each end, and outside those `edge` samples that `mode` makes up.
    pad: int
    edge: int
    mode: str
    # How many are made up at the end, if that is another number.
    end_edge: int | None = None
    # How far into the extended clip the first frame starts.
    skip: int = 0
    # A shorter clip has no frames.
    min_samples: int = 1

    # For a model whose input has a fixed duration: its samples and its frames.
    max_samples: ClassVar[int | None] = None
    fixed_width: ClassVar[int | None] = None

    def counts(self, samples: Any) -> Any:
        """The number of frames that are computed."""
        spare = self.edge + self._with_zeros(samples) + self._after - self.skip - self.n_fft
        if is_number(samples):
            if samples >= self.min_samples:
                return 1 + max(spare, 0) // self.hop
            return 0
        return (1 + spare * (spare > 0) // self.hop) * (samples >= self.min_samples)

    def lengths(self, samples: Any) -> Any:
        """The number of frames that belong to the clip."""
        return self.counts(samples)

    def batch_frames(self, rows: Tensor, lengths: Tensor) -> Tensor:
        """`[rows, frames, n_fft]` of clips that start their rows, each extended at its own end.

        No value is read, so a GPU is not waited for. Frames past a clip's last mean nothing.
        """
        width, margin, lengths = rows.shape[1], self.pad + self.edge, lengths[:, None]
        real = torch.arange(width, device=rows.device) < lengths
        margins = (margin, self._extended(width) - margin - width)
        signal = torch.nn.functional.pad(torch.where(real, rows, 0), margins)
        if self._makes_up_samples:
            # Places count from the start of the clip with its `pad` zeros.
            sizes = self._with_zeros(lengths).clamp(min=1)
            before = torch.arange(-self.edge, 0, device=rows.device).expand(len(rows), -1)
            places = torch.cat([before, sizes + torch.arange(self._after, device=rows.device)], 1)
            edges = signal.gather(1, self._sources(places, sizes) + self.edge)
            signal = signal.scatter(1, places + self.edge, edges)
        return signal[:, self.skip :].unfold(1, self.n_fft, self.hop)[:, : self.counts(width)]

    def blocks(
        self,
        clips: Sequence[Tensor],
        counts: Sequence[int],
        size: int,
        prepare: Callable[[Tensor, Tensor], Tensor],
    ) -> Iterator[Tensor]:
        """The frames of one-axis CPU clips, at most `size` at a time, in one buffer.

        Several clips must fit in one block. `prepare(frames, out)` writes frames to the buffer, so
        that no pass over them only copies.
        """
        signal, starts = self._joined(clips)
        signal, total = signal[self.skip :] if self.skip else signal, sum(counts)
        size = -(-total // -(-total // size))
        buffer = work_buffer("frames", size, self.n_fft)
        if total > size:  # one long clip
            frames = signal.unfold(0, self.n_fft, self.hop)[:total]
            for part in frames.split(size):
                yield prepare(part, buffer[: part.shape[0]])
        elif len(clips) == 1 or total * self.n_fft >= _GATHER_BELOW * len(clips):
            for start, count, part in zip(starts, counts, buffer.split_with_sizes(counts)):
                span = signal[start : start + (count - 1) * self.hop + self.n_fft]
                prepare(span.unfold(0, self.n_fft, self.hop), part)
            yield buffer
        else:
            before = accumulate(counts, initial=0)
            firsts = np.repeat([start - n * self.hop for start, n in zip(starts, before)], counts)
            firsts += np.arange(0, total * self.hop, self.hop)
            windows = signal.unfold(0, self.n_fft, 1)
            torch.index_select(windows, 0, torch.from_numpy(firsts), out=buffer)
            yield prepare(buffer, buffer)

    @property
    def _after(self) -> int:
        if self.end_edge is None:
            return self.edge
        return self.end_edge

    @property
    def _makes_up_samples(self) -> bool:
        return self.mode != "constant" and bool(self.edge or self._after)

    def _with_zeros(self, samples: Any) -> Any:
        return samples + 2 * self.pad

    def _extended(self, samples: int) -> int:
        # A clip shorter than one frame is filled with zeros, so that it is not lost.
        size: int = self.edge + self._with_zeros(samples) + self._after
        return max(size, self.skip + self.n_fft)

    def _sources(self, places: Tensor, sizes: Tensor) -> Tensor:
        """The places within each clip that `mode` repeats at these places outside it."""
        if self.mode == "circular":
            return places % sizes
        if self.mode == "replicate":
            return torch.minimum(places.clamp(min=0), sizes - 1)
        if self.mode == "symmetric":  # a reflection that repeats the outermost sample
            folded = places % (2 * sizes)
            return torch.minimum(folded, 2 * sizes - 1 - folded)
        period = (2 * sizes - 2).clamp(min=1)
        folded = places % period
        return torch.minimum(folded, period - folded)

    def _joined(self, clips: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """The extended clips end to end, and where each starts."""
        edge, after = self.edge, self._after
        sizes = [clip.shape[0] for clip in clips]
        totals = [self._extended(size) for size in sizes]
        if totals == sizes and len(clips) == 1:
            return clips[0], [0]
        margin = self.pad + edge
        gaps = [total - margin - size for total, size in zip(totals, sizes)]
        zeros = {gap: clips[0].new_zeros(gap) for gap in {margin, *gaps}}
        pieces: list[Tensor] = []
        for clip, gap in zip(clips, gaps):
            pieces += (zeros[margin], clip, zeros[gap])
        signal, starts = torch.cat(pieces), list(accumulate(totals[:-1], initial=0))
        if not self._makes_up_samples:
            return signal, starts
        values = signal.numpy()
        # The first sample that a reflection copies, counted from the clip's edge.
        inset = {"reflect": 1, "symmetric": 0}.get(self.mode)
        for start, size in zip(starts, sizes):
            first = start + edge
            end = first + self._with_zeros(size)
            own = values[first:end]
            if inset is not None and len(own) > max(edge, after):
                values[start:first] = own[inset : inset + edge][::-1]
                values[end : end + after] = own[::-1][inset : inset + after]
            else:
                mode: Any = PAD_MODES.get(self.mode, self.mode)
                values[start : end + after] = np.pad(own, (edge, after), mode)
        return signal, starts
