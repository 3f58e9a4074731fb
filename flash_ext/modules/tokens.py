"""The forms in which a layer works on its input."""

import torch
from torch import Tensor

from flash_ext._arguments import nested
from flash_ext._arguments.padding import Packing, can_pack
from flash_ext.modules import masking


class Tokens:
    """The input as it came. `values` are what the layer computes on."""

    offsets: Tensor | None = None
    """If `values` are sequences end to end, and need no mask to hide their padding."""
    length = 0
    """Of the padded sequences, where there are `offsets`."""

    def __init__(self, values: Tensor, padding: Tensor | None) -> None:
        self.values, self.padding = values, padding

    def spread(self, values: Tensor) -> Tensor:
        """Such values in the input's shape, which masks refer to."""
        return values

    def gather(self, spread: Tensor) -> Tensor:
        return spread

    def whole(self) -> Tensor:
        return self.spread(self.values)

    def result(self, values: Tensor) -> Tensor:
        return self.spread(values)


class NestedTokens(Tokens):
    def __init__(self, name: str, tensor: Tensor) -> None:
        values, self.offsets, self._nest = nested.pack(name, tensor)
        super().__init__(values, None)

    def result(self, values: Tensor) -> Tensor:
        return self._nest(values)


class BlankedTokens(Tokens):
    """All tokens, where packing is not possible. The padding goes in and comes out as zeros."""

    def __init__(self, x: Tensor, padding: Tensor, batch_first: bool) -> None:
        self._padded = masking.padded_rows(padding, batch_first)
        super().__init__(self.result(x), padding)

    def result(self, values: Tensor) -> Tensor:
        return values.masked_fill(self._padded, 0)


class PackedTokens(Tokens):
    """The real tokens alone."""

    def __init__(
        self, x: Tensor, padding: Tensor | None, on_host: Tensor | None, batch_first: bool
    ) -> None:
        self._batch_dim = None if x.dim() == 3 else 0 if batch_first else 1  # if it is missing
        x = x if self._batch_dim is None else x.unsqueeze(self._batch_dim)
        batch, self.length = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
        padded = torch.zeros(batch, self.length, dtype=torch.bool, device="cpu")
        if on_host is not None:
            padded = masking.is_padding(on_host).reshape(batch, self.length)
        self._packing = Packing(padded, x.device, batch_first)
        super().__init__(self._packing.pack(x), padding)
        if on_host is None or masking.only_hides(on_host):
            self.offsets = self._packing.offsets

    def spread(self, values: Tensor) -> Tensor:
        x = self._packing.unpack(values)
        return x if self._batch_dim is None else x.squeeze(self._batch_dim)

    def gather(self, spread: Tensor) -> Tensor:
        x = spread if self._batch_dim is None else spread.unsqueeze(self._batch_dim)
        return self._packing.pack(x)


def without_padding(
    inputs: list[tuple[Tensor, Tensor | None]], batch_first: bool, by_token: bool
) -> list[Tokens]:
    """The tokens of each input and its padding mask, for `skip_padding`.

    `by_token` says that the layer may be given the tokens in another arrangement.
    """
    if by_token and all(padding is None or can_pack(padding) for _, padding in inputs):
        read = [None if padding is None else padding.cpu() for _, padding in inputs]
        given = [masking.is_padding(mask) for mask in read if mask is not None]
        if torch.compiler.is_compiling() or any(padded.any() for padded in given):
            return [
                PackedTokens(*each, mask, batch_first)
                for each, mask in zip(inputs, read, strict=True)
            ]
        return [Tokens(x, padding) for x, padding in inputs]
    return [
        Tokens(x, None) if padding is None else BlankedTokens(x, padding, batch_first)
        for x, padding in inputs
    ]
