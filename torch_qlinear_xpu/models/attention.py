"""Where pickles of format version 1 find `SplitAttention`."""

from ..nn.attention import SplitAttention

__all__ = ["SplitAttention"]
