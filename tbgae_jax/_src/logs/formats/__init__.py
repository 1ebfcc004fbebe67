"""Each format of agent log: a schema, and a function from a record to transcripts."""
