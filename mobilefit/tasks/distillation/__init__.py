"""What the tasks that learn only from a teacher share."""
