"""What ``stallwatch doctor`` looks at, one module for each thing."""
