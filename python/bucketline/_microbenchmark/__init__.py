"""What `bucketline bench` and `bucketline info` measure."""
