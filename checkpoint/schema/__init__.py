"""What a checkpoint is made of, and may hold: types, boxes, the table, limits and rules."""
