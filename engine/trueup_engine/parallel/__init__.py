"""Several ranks. The caller schedules; each rank is a process that has weights and pools, and runs steps."""
