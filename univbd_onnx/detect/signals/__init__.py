"""The measurements that the detector combines."""
