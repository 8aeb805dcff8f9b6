"""How a step of a frame is run: called directly here, or replayed from a CUDA graph by a subclass."""

from collections.abc import Callable, Sequence

from torch import Tensor

Step = Callable[..., tuple[Tensor, ...]]


def bucket_for(count: int, least_step: int) -> int:
    """`count` rounded up to one of four sizes in each doubling, so by at most a quarter."""
    step = max(least_step, 1 << max(0, count.bit_length() - 3))
    return -(-count // step) * step


class Replay:
    """Calls `step(*rows, *tables, *options)`.

    A subclass may lengthen the tensors to a bucket's size and record the step once for all later calls, so:

    - `rows` share their length, and so does every result. Without rows, results keep the shapes they have.
    - Results are valid until the next call with the same step and options.
    - Each of the `tables` has a length of its own. Those that are always equally long stay so.
    - Padding is -1 in signed integer tensors and 0 in others. It must not change a real row or any state.
    - `options` are hashable constants, or tensors whose shapes seldom change; with `step` they name the recording.
    - The step does not write to its arguments, which may be copies.
    - The step reads nothing back to the host. All that varies between calls is in its arguments, and state that it
      updates in place never moves.
    - A `costly` step is padded less, at the price of more recordings.
    """

    pads = False
    # How many times longer than now the tensors of later calls may well be, so that buffers are made with room.
    growth = 1.0
    # How many calls so far were slowed by recording.
    delays = 0

    def __call__(
        self,
        step: Step,
        rows: Sequence[Tensor | None],
        tables: Sequence[Tensor | None] = (),
        options: Sequence[object] = (),
        costly: bool = False,
    ) -> tuple[Tensor, ...]:
        return step(*rows, *tables, *options)
