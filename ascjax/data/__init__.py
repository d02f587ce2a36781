"""From files on disk to batches. Nothing here needs a device."""
