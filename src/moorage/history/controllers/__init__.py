"""On the leader: follows pods and Jobs, finds their users, and stores what it sees."""
