"""Transcripts: words that may have been said, and recordings longer than Whisper hears at once."""
