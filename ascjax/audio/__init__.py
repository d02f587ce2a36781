"""Reading audio: files, pipes and arrays become mono recordings, and those become segments."""
