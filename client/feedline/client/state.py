"""Saves and restores a loader's position as a small JSON value, which is equal on all hosts."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from feedline.client.state_migration import get_upgrade_hint, migrate_cursor, remove_fixed_widths
from feedline.common.hashing import digest_bytes
from feedline.common.validation import validate_choice, validate_field_names
from feedline.ordering.nodes import Cursor
from feedline.ordering.plan import CHANGES, Identity, Plan
from feedline.protocol.errors import StateError

FORMAT = 2
_KEYS = ("feedline_state", "step", "position", "identity")


def save_state(plan: Plan, step: int, cursor: Cursor) -> dict[str, Any]:
    """Returns a JSON value with `step`, `cursor`, the identity of `plan` and a checksum."""
    values = msgspec.to_builtins((FORMAT, step, cursor, plan.identity))
    return {**dict(zip(_KEYS, values, strict=True)), "checksum": _compute_checksum(values)}


def restore_state(plan: Plan, state: Any, allow: str | Iterable[str]) -> tuple[int, Cursor]:
    """Validates a state, and migrates it to the current format.

    Args:
        plan: The plan of the pipeline to resume.
        state: A result of `save_state`, in this format or an earlier one.
        allow: The names of the changes to the stream to accept, from `CHANGES`.

    Returns:
        The step, and the cursor in the order of `plan`.

    Raises:
        StateError: `state` is not a state, is corrupt or has a later format, or the stream has a
            change that `allow` does not name.
        ValueError: `allow` has an unknown name.
    """
    allowed = validate_field_names("allow", allow)
    for name in allowed:
        validate_choice("Each name in allow", name, CHANGES)
    if not isinstance(state, dict) or _KEYS[0] not in state:
        raise StateError(f"This is not a value from get_state(): {repr(state)[:100]}")
    values = [state.get(key) for key in _KEYS]
    format_version, step, cursor, identity = values
    if format_version not in range(1, FORMAT + 1):
        raise StateError(
            f"The state has format {format_version!r}, and this release reads up to {FORMAT}. "
            "Upgrade."
        )
    if state.get("checksum") != _compute_checksum(values):
        raise StateError("The state is damaged: its checksum does not match. Use another copy.")
    changes = plan.identity.list_differences(msgspec.convert(identity, Identity))
    if rejected := [(name, text) for name, text in changes if name not in allowed]:
        rejected_names = {name for name, _ in rejected}
        hint = get_upgrade_hint(plan.order, rejected_names) if format_version == 1 else ""
        description = "; ".join(text for _, text in rejected)
        required = sorted({name for name, _ in changes})
        raise StateError(
            f"The state belongs to another stream: {description}.{hint} "
            f"To resume from its position anyway, give allow={required}."
        )
    cursor = msgspec.to_builtins(cursor)
    if format_version == 1:
        cursor = migrate_cursor(cursor)
    if any(name in ("weights", "sources") for name, _ in changes):
        cursor = remove_fixed_widths(cursor)
    return int(step or 0), plan.order.adopt_cursor(cursor)


def _compute_checksum(values: Any) -> str:
    return digest_bytes(json.dumps(values, sort_keys=True, default=repr).encode())
