"""The judgement of each act, whichever language it was written in."""
