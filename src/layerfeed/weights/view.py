"""Getting the real value of a weight, or of a view of one."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerfeed.checkpoint.tensors import elements_spanned
from layerfeed.common.sizes import ceil_div
from layerfeed.weights.autograd import untracked
from layerfeed.weights.lookup import look_up
from layerfeed.weights.recipes.evaluation import private_copy
from layerfeed.weights.recipes.graph import Step, aten
from layerfeed.weights.recipes.symbolic import Symbolic
from layerfeed.weights.specs import Piece
from layerfeed.weights.state import WeightState

_ONLY_EXPERT = Step(aten.select.int, (0, 0), {})


class InPiece(NamedTuple):
    """A tensor is these views of that piece."""

    piece: Piece
    views: tuple[Step, ...]


class WeightView(Symbolic):
    """A tensor without data that can fetch its value. Its methods need the pipeline's turn."""

    state: WeightState

    def locate(self) -> InPiece | None:
        """The one piece that holds this tensor. None if it is spread over several."""
        pieces, views = self.state.pieces, self.views
        if len(pieces) == 1:
            return InPiece(pieces[0], views)
        if self.state.is_routed and views and views[0].op is aten.select.int:
            dim, expert = views[0].args
            if dim == 0:
                return InPiece(pieces[expert], (_ONLY_EXPERT, *views[1:]))
        return None

    def borrow(self) -> Tensor:
        """Its value, until another weight is borrowed. It must lie in one piece."""
        location = self.locate()
        assert location
        return self.borrow_piece(*location)

    def borrow_piece(self, piece: Piece, views: tuple[Step, ...] = ()) -> Tensor:
        with untracked():
            return self._apply_views(self.state.provider.borrow(piece), views)

    def materialize(self) -> Tensor:
        """Its value, in memory that nothing overwrites."""
        with untracked():
            if len(self.state.pieces) > 1:
                if self.locate():
                    return private_copy(self.borrow())
                part = self._from_some_rows()
                if part is not None:
                    return part
                self.state.provider.warn_of_whole(self.state.name, self.state.recipe.meta.nbytes)
            return self._apply_views(self.state.materialize(), self.views)

    def as_parameter(self, value: Tensor) -> Tensor:
        """Mark a value as the loaded weight would be, since matmul picks its kernel by that."""
        if not self.state.needs_grad:
            return value
        # A view, because autocast would cache its cast of a leaf.
        return value.detach().requires_grad_().view_as(value)

    def _apply_views(self, value: Tensor, views: tuple[Step, ...]) -> Tensor:
        value = self.as_parameter(value)
        for view in views:
            value = view(value)
        return value

    def _from_some_rows(self) -> Tensor | None:
        """The value of a view that lies within a few rows of a sliced matrix, from those alone."""
        whole, view = self.state.recipe.meta, self.meta
        is_plain_matrix = whole.is_contiguous() and not self.state.is_routed
        if not is_plain_matrix or view.dtype != whole.dtype or not view.numel():
            return None
        width = whole.shape[1]
        first, offset = divmod(int(view.storage_offset() - whole.storage_offset()), width)
        end = offset + elements_spanned(tuple(view.shape), view.stride())
        count = ceil_div(end, width)
        if count == len(whole):
            return None
        rows = look_up(self.state, torch.arange(first, first + count))
        return rows.as_strided(view.shape, view.stride(), offset)
