"""Turns fused steps into a task list: stream assignment, arena planning, the bind table and packed constants."""
