"""Small recordings whose episodes are interleaved and spread over files, as those of vector envs are."""

import numpy as np

import rlrecord


def steps(eps_id, t, length):
    """Every value follows from the episode and the step."""
    eps_id, t = np.broadcast_arrays(eps_id, t)
    code = eps_id * 1000 + t
    return {
        "obs": np.stack([code, -code], axis=1).astype(np.float32),
        "actions": code % 3,
        "rewards": code / 7,
        "eps_id": eps_id,
        "t": t,
        "terminateds": t == length - 1,
        "new_infos": [
            {"code": np.int32(c), 5: (1, 2)} | ({"end": {"won": True}} if end else {})
            for c, end in zip(code, t == length - 1, strict=True)
        ],
    }


def record(folder, episodes=range(3), length=8, policies=("a", "b"), **options):
    """Two steps of each episode in a batch, which is a file and an iteration. Odd episodes are evaluations."""
    with rlrecord.Writer(folder, **options) as writer:
        for start in range(0, length, 2):
            for policy in policies:
                for phase in ("train", "eval"):
                    in_phase = [number for number in episodes if number % 2 == (phase == "eval")]
                    agents = [f"{policy}0", f"{policy}1"]
                    if in_phase:
                        eps_id, t, agent = (grid.ravel() for grid in np.meshgrid(in_phase, [start, start + 1], agents))
                        writer.write(
                            steps(eps_id, t, length),
                            policy_id=policy,
                            agent_id=agent,
                            phase=phase,
                            iteration=start // 2,
                        )
            writer.flush()
    return folder
