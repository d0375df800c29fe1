"""`EvictionQueue`: chooses the conversation to forget when a ledger is full, fairly between tenants."""

import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

# A tenant that has sent nothing for this long gives up its memory first, however little it holds.
_IDLE_TENANT_SECONDS = 3600
_TENANT_BYTES = 700


@dataclass(slots=True, eq=False)
class _Tenant:
    id: str
    size_bytes: int = 0
    last_used: float = 0
    # The size in bytes and the block count of each conversation, least recently used first.
    conversations: OrderedDict[int, tuple[int, int]] = field(default_factory=OrderedDict)


class EvictionQueue:
    """Tracks the size of each conversation, and evicts the least recently used one of the largest tenant."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.block_count = 0
        self._tenants: OrderedDict[str, _Tenant] = OrderedDict()  # least recently used first
        # Tenants by the bit length of their size, which finds one of the largest without sorting.
        self._size_classes: defaultdict[int, OrderedDict[_Tenant, None]] = defaultdict(OrderedDict)

    @property
    def tenant_count(self) -> int:
        """The number of tenants that have a conversation."""
        return len(self._tenants)

    def record_use(self, tenant_id: str, conversation_id: int, size_bytes: int, block_count: int) -> None:
        """Set a conversation's size, and make it and its tenant the most recently used."""
        if tenant_id not in self._tenants:
            self._tenants[tenant_id] = _Tenant(tenant_id)
            self.size_bytes += _TENANT_BYTES
        self.resize(tenant_id, conversation_id, size_bytes, block_count)
        tenant = self._tenants[tenant_id]
        tenant.last_used = time.monotonic()
        tenant.conversations.move_to_end(conversation_id)
        self._tenants.move_to_end(tenant_id)

    def resize(self, tenant_id: str, conversation_id: int, size_bytes: int, block_count: int) -> None:
        """Set a conversation's size without changing its position in the queue."""
        tenant = self._tenants[tenant_id]
        old_bytes, old_count = tenant.conversations.get(conversation_id, (0, 0))
        tenant.conversations[conversation_id] = size_bytes, block_count
        self._add_usage(tenant, size_bytes - old_bytes, block_count - old_count)

    def pop(self) -> tuple[int, int]:
        """Remove the next conversation to evict, and return its id and its block count."""
        tenant = next(iter(self._tenants.values()))
        if time.monotonic() - tenant.last_used < _IDLE_TENANT_SECONDS:
            largest_class = max(size_class for size_class, tenants in self._size_classes.items() if tenants)
            tenant = next(iter(self._size_classes[largest_class]))
        conversation_id, (size_bytes, block_count) = tenant.conversations.popitem(last=False)
        self._add_usage(tenant, -size_bytes, -block_count)
        if not tenant.conversations:
            del self._tenants[tenant.id], self._size_classes[0][tenant]
            self.size_bytes -= _TENANT_BYTES
        return conversation_id, block_count

    def _add_usage(self, tenant: _Tenant, size_bytes: int, block_count: int) -> None:
        self._size_classes[tenant.size_bytes.bit_length()].pop(tenant, None)
        tenant.size_bytes += size_bytes
        self._size_classes[tenant.size_bytes.bit_length()][tenant] = None
        self.size_bytes += size_bytes
        self.block_count += block_count
