"""Running CRIU, and the little that we read and change in its images."""
