"""Files, threads and the terminal. Nothing here knows of audio or models."""
