"""How the engine divides a batch's memory among the cache, waiting calls and the working one."""

from dataclasses import dataclass
from typing import Self

from layerfeed.batch.memory.estimate import SMALLEST_CHUNK, MemoryEstimate
from layerfeed.batch.memory.room import measure_host_room
from layerfeed.models.chunks.masks import KEPT_ENTRIES
from layerfeed.models.running.feed import runtime_of

_SHARE_FOR_CACHE = 2 / 3
_SHARE_FOR_KEYS = 1 / 6  # The copies that a wide call makes, beyond the room for working.
_SHARE_OF_HOST_FOR_CACHE = 3 / 4
_SHARE_OF_FREE_FOR_ONE_ROW = 0.9
# Copying a cache this many times as large as the weights that are copied, a row gains 80% of what
# any number of neighbours could give it.
_MOST_CACHE_PER_WEIGHT = 4
_LAYERS_IN_TRANSIT = 2
_FEW_TOKENS = 16
_SHORT_ROW = 64  # Recurrent states get room for as many such rows as the keys do, up to half.
_DIGITS_OF_A_SIZE = 4  # Binary ones, so that a large call grows by an eighth at most.
_BYTES_PER_MASK_ENTRY = 8


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Sizes in bytes, unless their names say otherwise. Without a GPU, those on the host are 0."""

    memory: MemoryEstimate
    layers: int
    cache: int
    cache_on_host: int
    states: int  # Of recurrent layers.
    waiting: int  # What calls hold while another works. They may use the cache's rest too.
    waiting_on_host: int
    call: int
    host: int

    @classmethod
    def of(cls, memory: MemoryEstimate) -> Self:
        room, footprint = memory.room, memory.footprint
        pipeline = runtime_of(memory.model).pipeline
        host = 0 if room.overcommits else measure_host_room(memory.model)
        cache_on_host = int(host * _SHARE_OF_HOST_FOR_CACHE)
        # Inside a block, a call holds tensors that cannot be reached from outside.
        saves_passes = pipeline.lends_whole_blocks and pipeline.metrics.transferred_bytes
        waiting_on_host = host - cache_on_host if saves_passes else 0
        if not pipeline.metrics.streamed_bytes:
            worthwhile = _MOST_CACHE_PER_WEIGHT * pipeline.metrics.transferred_bytes
            cache_on_host = min(cache_on_host, worthwhile)
        cache = int(room.waiting * _SHARE_FOR_CACHE)
        for_keys = int(room.waiting * _SHARE_FOR_KEYS)
        layers = footprint.full_layers + footprint.sliding_layers
        states_of_a_row = 2 * footprint.per_state
        short_row = states_of_a_row + _SHORT_ROW * layers * footprint.cached_per_layer
        states = min(cache // 2, cache * states_of_a_row // max(1, short_row))
        return cls(
            memory=memory,
            layers=layers,
            cache=cache - states,
            states=states,
            cache_on_host=cache_on_host,
            waiting=room.waiting - cache - for_keys,
            waiting_on_host=waiting_on_host,
            call=room.working + for_keys,
            host=host,
        )

    @property
    def slot(self) -> int:
        """What one token takes in the cache."""
        return self.layers * self._layer

    @property
    def slots(self) -> int:
        """The most slots for rows that run together."""
        return self._slots_within(self.cache, self.cache_on_host)

    @property
    def slots_for_one_row(self) -> int:
        """The most slots for a row that runs alone, which may take all that is free."""
        free = int(self.memory.room.free * _SHARE_OF_FREE_FOR_ONE_ROW)
        footprint = self.memory.footprint
        per_key = footprint.per_key + footprint.per_score.working
        in_transit = free // (_LAYERS_IN_TRANSIT * self._layer + per_key)
        return max(free // (self.slot + per_key), min(in_transit, self.host // self.slot))

    @property
    def rows(self) -> int:
        """The most rows whose next logits fit, and their states before and after a pass."""
        footprint = self.memory.footprint
        logits = footprint.vocabulary * self.memory.model.dtype.itemsize
        rows = self.waiting // (logits + footprint.per_token.waiting)
        if footprint.per_state:
            rows = min(rows, self.states // (2 * footprint.per_state))
        return max(1, rows)

    @property
    def tokens_of_a_lone_call(self) -> int:
        """The most in one call, for a prompt that would take a pass for each further one."""
        return (self.call + self.waiting) // self.memory.footprint.per_token.working

    @property
    def tile_entries(self) -> int:
        """The most pairs of tokens for which attention has scores at once."""
        per_entry = self.memory.footprint.per_score.working + _BYTES_PER_MASK_ENTRY
        return max(1, self.call // 4 // per_entry)

    def layers_on_host(self, capacity: int) -> int:
        """How many layers of a cache of this many slots the host must keep."""
        if capacity * self.slot <= self.cache:
            return 0
        # Half of the cache's room then goes to waiting calls, if the host can make up for it.
        layer = capacity * self._layer
        staying = max(0, self.cache // 2 // layer - _LAYERS_IN_TRANSIT)
        for_cache = self.cache_on_host if capacity <= self.slots else self.host
        leaving = min(self.layers - staying, for_cache // layer)
        return leaving if leaving > _LAYERS_IN_TRANSIT else 0

    def tokens_on_device(self, capacity: int, rows: int) -> int:
        """The most tokens in a pass whose activations all wait on the device."""
        footprint = self.memory.footprint
        per_token = footprint.per_token.waiting
        if self.layers_on_host(capacity):  # Calls then wait inside attention too.
            per_token = max(per_token, footprint.per_token_in_attention)
        kept_mask = min(KEPT_ENTRIES, self.tile_entries) * self.memory.model.dtype.itemsize
        per_token += min(per_token, kept_mask // self.memory.room.tokens_at_once)
        return max(SMALLEST_CHUNK, rows, self._for_waiting(capacity, rows) // per_token)

    def tokens_with_host(self, capacity: int, rows: int) -> int:
        """The most tokens in a pass whose activations wait on the host."""
        footprint = self.memory.footprint
        on_host = self.waiting_on_host // footprint.per_token.waiting
        # Each call's positions, masks and rotary tables stay on the device.
        staying = self._for_waiting(capacity, rows) // footprint.per_position
        return max(self.tokens_on_device(capacity, rows), min(on_host, staying))

    def padded_size(self, tokens: int) -> int:
        """The size to which a product of this many tokens is padded, or 0 if any size will do.

        For 16 bits on a CPU, torch compiles a kernel for each size, and keeps up to 700 MB of them.
        """
        model = self.memory.model
        if model.device.type != "cpu" or model.dtype.itemsize != 2 or tokens <= _FEW_TOKENS:
            return 0
        step = max(8, 1 << (tokens.bit_length() - _DIGITS_OF_A_SIZE))
        return tokens + -tokens % step

    def holds_call(self, tokens: int, keys: int) -> bool:
        """Whether a call with this many tokens, and keys of all its bundles, can work."""
        footprint = self.memory.footprint
        per_key = footprint.per_key + footprint.per_score.working
        return tokens * footprint.per_token.working + keys * per_key <= self.call

    @property
    def _layer(self) -> int:
        return max(1, self.memory.footprint.cached_per_layer)

    def _for_waiting(self, capacity: int, rows: int) -> int:
        on_host = self.layers_on_host(capacity)
        layers = self.layers - on_host + _LAYERS_IN_TRANSIT * bool(on_host)
        unused = max(0, self.cache - layers * capacity * self._layer)
        logits = rows * self.memory.footprint.vocabulary * self.memory.model.dtype.itemsize
        return self.waiting + unused - logits

    def _slots_within(self, on_device: int, on_host: int) -> int:
        in_transit = on_device // (_LAYERS_IN_TRANSIT * self._layer)
        # One layer more, since whole layers move.
        spread = (on_device + on_host) // (self.slot + (_LAYERS_IN_TRANSIT + 1) * self._layer)
        spread = max(spread, on_host // self.slot)
        return max(on_device // self.slot, min(in_transit, spread))
