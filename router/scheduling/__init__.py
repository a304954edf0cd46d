"""Who runs where, and when. Events and a time go in, decisions come out: no I/O and no asyncio."""
