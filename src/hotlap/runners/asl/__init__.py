"""The `asl` runner: Actor-Sharer-Learner (Xin et al., 2023, arXiv:2305.04180).

The actor and the learner are threads. Compiled code and envpool release the GIL while they work,
and threads share a replay buffer of any size without copying it.
"""
