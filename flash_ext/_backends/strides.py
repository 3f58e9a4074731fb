"""How tensors lie in memory."""

from torch import Tensor

from flash_ext._symbolic import surely, typically


def empty_like(model: Tensor, cols: int) -> Tensor:
    """An uninitialised tensor of `model`'s shape, but `cols` wide.

    Its rows lie as far out in memory as `model`'s. Heads that are interleaved in the rows of a
    projection thus come back interleaved, and merging them costs no copy.
    """
    rows = model.dim() - 2
    place = rows
    while place > 0 and typically(model.shape[rows] > 1):
        stride = model.stride(place - 1)
        inside_a_row = typically(stride > 0) and typically(stride < model.stride(rows))
        if typically(model.shape[place - 1] > 1) and not inside_a_row:
            break
        place -= 1
    leading = model.shape[:rows]
    stored = model.new_empty(*leading[:place], model.shape[rows], *leading[place:], cols)
    return stored.movedim(place, rows)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view in which the dimensions that `expand` made have size 1 again."""
    for dim, stride in enumerate(tensor.stride()):
        if surely(stride == 0) and surely(tensor.shape[dim] > 1):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
