from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    """The part of a canvas that is being denoised."""

    canvas: list[int]  # the prompt, then the answer with masks where it has no token yet
    positions: range  # the whole block, which may open with the prompt's tail
    writable: range  # those of them that are not prompt
    mask_id: int

    def masked(self) -> list[int]:
        canvas, mask_id = self.canvas, self.mask_id
        return [position for position in self.writable if canvas[position] == mask_id]

    def filled(self) -> list[int]:
        canvas, mask_id = self.canvas, self.mask_id
        return [position for position in self.writable if canvas[position] != mask_id]

    def tokens(self) -> list[int]:
        return self.canvas[self.writable.start : self.writable.stop]
