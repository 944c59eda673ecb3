"""Messages, values and spaces as bytes. docs/protocol.md is the specification."""
