"""The `asl` runner: Actor-Sharer-Learner (Xin et al., 2023, arXiv:2305.04180).

The actor and the learner are threads. Compiled code and envpool let go of the interpreter's lock
while they work, and threads share a replay of any size without copying it.
"""
