"""The `generate` stage, which generates every answer that a job requires and the store does not contain.

`backlog` finds the missing answers and `scheduler` decides which trajectories run next. A `Trajectory` runs a
method, passing it one `MethodTurn` per answer.
"""
