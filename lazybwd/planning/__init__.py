"""What is known of a region and what its loop has done, and from those, which plan runs."""
