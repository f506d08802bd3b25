"""Run the step on a few samples, to learn whether other batches are meaningful for it, and what they would take."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_devguard.parity.record.intercept import Arguments
from lightning_devguard.parity.replay.splits import NoScoresError, Splitter
from lightning_devguard.state.sketches import dense_tensors

# Few other axes have both of these lengths, so the batch's is easy to tell.
_SIZES = (7, 5)
# A step is taken to hold this many tensors at a time, each as large as the largest that a layer gets or returns.
_TENSORS_HELD = 8


@dataclass(frozen=True)
class Probe:
    """`is_contrastive` if the step makes a matrix of the batch with itself, such as of similarities or covariances."""

    is_contrastive: bool
    bytes_per_row: float


def _is_matrix(value: Any) -> bool:
    return type(value) is Tensor and value.dim() == 2 and value.is_floating_point() and not value.is_nested


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes_with_a_square: set[int] = set()
        # For each batch size, the matrices whose rows and columns are both multiples of it, by those multiples.
        self.multiples: dict[int, set[tuple[int, int]]] = {size: set() for size in _SIZES}
        self.largest_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_matrix(result):
            return result
        rows, columns = result.shape
        for size in _SIZES:
            if rows and columns and rows % size == columns % size == 0:
                self.multiples[size].add((rows // size, columns // size))
        if rows == columns > 2:  # two by two is the matrix from which a correlation is read
            lengths = {length for _, tensor in dense_tensors(args) for length in tensor.shape}
            # Two views of each sample may be stacked.
            self.sizes_with_a_square |= {size for size in _SIZES if lengths & {size, 2 * size}}
        return result

    def add_call(self, module: nn.Module, arguments: Arguments, output: Any, is_leaf: bool) -> None:
        for _, tensor in dense_tensors((arguments, output)):
            self.largest_bytes = max(self.largest_bytes, tensor.numel() * tensor.itemsize)


def probe(splitter: Splitter) -> Probe:
    """The samples are spread over the first batch, and repeated if it has fewer. Raises NoScoresError."""
    if splitter.most_rows_in_a_batch() < max(_SIZES):
        raise NoScoresError
    first = splitter.recorded[0]
    split = [[first[index * len(first) // size] for index in range(size)] for size in _SIZES]
    squares_needed = len(_SIZES)
    with _Watcher() as watcher:
        try:
            splitter.run(split, hook=watcher.add_call)
        except NoScoresError:  # a score may be undefined on so few samples, and the second step has then not run
            squares_needed = 1
    bytes_per_row = _TENSORS_HELD * watcher.largest_bytes / max(_SIZES)
    grows_on_both_axes = bool(set.intersection(*watcher.multiples.values()))  # such as queries against all passages
    return Probe(grows_on_both_axes or len(watcher.sizes_with_a_square) >= squares_needed, bytes_per_row)
