"""The PTX front end: `syntax` parses, `decoder` turns statements into steps, and `isa` says what each one does."""
