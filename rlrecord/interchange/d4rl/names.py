"""D4RL's column names."""

from collections.abc import Collection

_OURS = {"observations": "obs", "next_observations": "new_obs", "terminals": "terminateds", "timeouts": "truncateds"}


def renames(names: Collection[str]) -> dict[str, str]:
    """A dataset's name for each of these columns that has D4RL's. It is empty unless the columns are named as D4RL's.

    Beside RLlib's `terminateds` or `eps_id`, a lone column `timeouts` is the user's own.
    """
    found = {name: ours for name, ours in _OURS.items() if name in names and ours not in names}
    is_rllibs = "terminateds" in names or "eps_id" in names
    return found if "observations" in found or "terminals" in found or ("timeouts" in found and not is_rllibs) else {}
