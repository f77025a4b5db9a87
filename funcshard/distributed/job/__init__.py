"""The processes of a job: joining them, the side channel between them, and ranks that are lost."""
